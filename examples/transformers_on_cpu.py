"""Lets the real transformers Trainer use FSDP and DeepSpeed on CPU ranks. Not needed with GPUs."""

import contextlib
import functools
import os

import torch
from accelerate.state import AcceleratorState, DistributedType, PartialState
from torch.distributed.fsdp import _flat_param, _optim_utils

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def arguments():
    """Returns the TrainingArguments that CPU ranks need, and none if there is a GPU for each rank."""
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return {}
    os.environ["DS_ACCELERATOR"] = "cpu"
    # accelerate 1.15 would name the device "cpu:0", to which torch cannot load a checkpoint.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    with contextlib.suppress(ImportError):
        import deepspeed

        # Its shared-memory collectives need a compiler, and would bypass torch.distributed.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = None
    if "LOCAL_RANK" in os.environ:
        backend = "gloo"
    return {"use_cpu": True, "ddp_backend": backend, "bf16": False, "dataloader_pin_memory": False}


@functools.cache
def allow_fsdp():
    """Keeps accelerate from dropping its FSDP plugin on CPU ranks, for the life of the process."""
    construct = AcceleratorState.__init__
    unflatten = _optim_utils._unflatten_orig_param_states

    def keep_the_plugin(state, *args, fsdp_plugin=None, **options):
        construct(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin and state.distributed_type == DistributedType.MULTI_CPU:
            state.fsdp_plugin = fsdp_plugin
            for shared in (vars(state), PartialState._shared_state):
                shared["distributed_type"] = DistributedType.FSDP
                shared["device"] = torch.device("cpu")
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = keep_the_plugin
    # Moving weights or states "to the CPU" would free their only copy.
    _flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
    _optim_utils._unflatten_orig_param_states = lambda *args: unflatten(*args[:-1], False)
