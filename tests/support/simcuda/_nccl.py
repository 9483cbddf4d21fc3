"""Makes c10d build the simulated backend wherever it would build NCCL's."""

import datetime
import pickle

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from support.simcuda._native import native

_init_process_group = dist.init_process_group
_dump_records = torch._C._distributed_c10d._dump_fr_trace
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


def _dump_without_the_transport(*arguments, **options):
    """The Flight Recorder would show the gathers that carry a collective as if the job had issued them."""
    dump = pickle.loads(_dump_records(*arguments, **options))
    if "entries" in dump:
        dump["entries"] = [each for each in dump["entries"] if native.TRANSPORT not in each["process_group"]]
    return pickle.dumps(dump)


def install() -> None:
    torch._C._distributed_c10d._dump_fr_trace = _dump_without_the_transport
    distributed_c10d._NCCL_AVAILABLE = True
    distributed_c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    for module in (dist, distributed_c10d):
        module.ProcessGroupNCCL = ProcessGroupNCCL
        module.init_process_group = _init_lazily
