"""Under ZeRO-3 `state_dict()` gives an empty tensor for each weight, and saving those raises no error.

The call itself is often right, as for its keys, or for an adapter that has been gathered. So each empty
tensor is marked, and raises only when it is written out.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._errors import CheckpointError
from keepstep._frames import calling_line, is_library, outwards
from keepstep._patching import wrapped
from keepstep._report import warn
from keepstep._tree import own_parameters

# The trainers' and DeepSpeed's own saves, which keep the partitions elsewhere.
_SAVERS = ("module_state_dict", "lightning_module_state_dict")
_WRITING = ("__reduce_ex__", "__deepcopy__", "data_ptr", "numpy", "storage", "untyped_storage")


class _Partitioned(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") not in _WRITING:
            return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
        problem = "holds empty tensors, because ZeRO-3 has partitioned the weights"
        if not _is_under("save_model"):
            raise CheckpointError(
                f"The state_dict() that is being saved at {calling_line()} {problem}. Call it inside "
                "deepspeed.zero.GatheredParameters(model.parameters()), which every rank must enter."
            )
        # An error would also cost DeepSpeed's own checkpoint, which the trainer writes next.
        warn(f"The model's file that this trainer saves {problem}. Only DeepSpeed's own checkpoint has them.")
        with torch._C.DisableTorchFunctionSubclass():
            return function(args[0].as_subclass(Tensor), *args[1:], **kwargs or {})


def _is_under(*functions: str) -> bool:
    """Whether a library's function of such a name is on the stack."""
    return any(each.f_code.co_name in functions and is_library(each) for each in outwards(sys._getframe(1)))


@contextmanager
def marking_empty_weights(names: Mapping[nn.Module, str]) -> Iterator[None]:
    with ExitStack() as patches:
        for module in filter(own_parameters, names):
            patches.enter_context(wrapped(module, "_save_to_state_dict", partial(_mark, module)))
        yield


def _mark(module: nn.Module, save: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
    save(destination, prefix, keep_vars)
    if keep_vars or _is_under(*_SAVERS):
        return
    for name, parameter in own_parameters(module):
        saved = destination.get(prefix + name)
        if saved is not None and not saved.numel() and getattr(parameter, "ds_numel", None):
            destination[prefix + name] = saved.as_subclass(_Partitioned)
