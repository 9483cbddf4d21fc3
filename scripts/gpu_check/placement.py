"""Which device each rank uses."""

import os
from typing import NamedTuple

import torch

from processes import rank


class Placement(NamedTuple):
    world: int
    gpus: int  # These CUDA devices may be real or simulated.
    is_simulated: bool

    @property
    def shares_a_gpu(self):
        return 0 < self.gpus < self.world

    def claim_device(self):
        """Returns this rank's device. It must be called before the process group starts."""
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        if not self.gpus:
            return torch.device("cpu")
        if self.shares_a_gpu:
            # NCCL refuses two ranks of one host on one GPU, so each poses as a host of its own.
            os.environ.update(NCCL_HOSTID=f"rank{rank()}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
            os.environ.update(NCCL_NVLS_ENABLE="0", NCCL_MAX_CTAS="2")
            os.environ.update(NODE_RANK=str(rank()), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", LOCAL_SIZE="1")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        return device
