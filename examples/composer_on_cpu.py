"""Lets Composer's real FSDP and 'auto' microbatching run on CPU ranks. Not needed with GPUs."""

import contextlib
import importlib

import torch
from composer.devices import DeviceCPU
from torch.distributed.fsdp import _flat_param, _init_utils


def allow_cpu():
    """Lifts the checks for a GPU, for the life of the process."""
    importlib.import_module("composer.trainer.trainer").DeviceGPU = DeviceCPU
    torch.cuda.current_device = lambda: torch.device("cpu")
    _init_utils._check_module_states_for_sync_module_states = lambda _: None
    # Moving weights "to the CPU" would free their only copy.
    _flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
