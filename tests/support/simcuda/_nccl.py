"""Makes c10d build the simulated backend wherever it would build NCCL's."""

import datetime

import torch.distributed as dist
from torch.distributed import distributed_c10d

from support.simcuda._native import native

_init_process_group = dist.init_process_group
# c10d holds only the C++ half of a backend. Without this list it would hand back a bare `Backend`.
_backends = []


class ProcessGroupNCCL(native.Nccl):
    class Options:
        split_from = None

    def __init__(self, store, rank, size, options):
        super().__init__(dist.ProcessGroupGloo(store, rank, size))
        self._options = options
        _backends.append(self)

    @property
    def options(self):
        return self._options

    def _group_start(self):
        pass

    def _group_end(self):
        pass


def _init_lazily(*arguments, device_id=None, **options):
    """Given a device, c10d would make later groups by splitting this one, which the backend cannot do."""
    _init_process_group(*arguments, **options)


def install() -> None:
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    for module in (dist, distributed_c10d):
        module.ProcessGroupNCCL = ProcessGroupNCCL
        module.init_process_group = _init_lazily
