"""Lets Lightning's real DeepSpeed and FSDP strategies run on CPU ranks. Not needed with GPUs."""

import functools
import os
from unittest import mock

import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # Its shared-memory collectives need a compiler, and would bypass torch.distributed.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if deepspeed.__version__ == "0.18.9":
        _detach_flat_weights(deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer)
    return deepspeed


@functools.cache
def _detach_flat_weights(optimizer):
    """This release leaves its flat weights in an autograd graph, and gloo refuses to gather into those."""
    optimizer.flatten_dense_tensors_aligned = torch.no_grad()(optimizer.flatten_dense_tensors_aligned)


class DeepSpeedOnCPU(DeepSpeedStrategy):
    def __init__(self, ranks, **options):
        import_deepspeed()
        super().__init__(parallel_devices=[torch.device("cpu", index) for index in range(ranks)], **options)

    def setup_environment(self):
        # DeepSpeedStrategy's own method adds only a check for CUDA.
        DDPStrategy.setup_environment(self)


class FSDPOnCPU(FSDPStrategy):
    def _setup_model(self, model):
        construct = FullyShardedDataParallel.__init__

        def construct_on_cpu(wrapper, *args, **options):
            construct(wrapper, *args, **(options | {"device_id": torch.device("cpu")}))

        with mock.patch.object(FullyShardedDataParallel, "__init__", construct_on_cpu):
            return super()._setup_model(model)
