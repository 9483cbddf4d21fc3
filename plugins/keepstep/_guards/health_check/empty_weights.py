"""Under ZeRO-3 `state_dict()` gives an empty tensor for each weight, and saving those raises no error.

The call itself is often right, as for its keys, or for an adapter that has been gathered. So each empty
tensor is marked, and raises only when it is written out.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from keepstep._errors import CheckpointError
from keepstep._frames import calling_line, is_library, outwards
from keepstep._patching import wrapped
from keepstep._tree import own_parameters

# The trainers' and DeepSpeed's own saves, which keep the partitions elsewhere.
_SAVERS = ("module_state_dict", "lightning_module_state_dict")
_WRITING = ("__reduce_ex__", "__deepcopy__", "data_ptr", "numpy", "storage", "untyped_storage")


class _Partitioned(Tensor):
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _WRITING:
            raise CheckpointError(
                f"The state_dict() that is being saved at {calling_line()} holds empty tensors, because "
                "ZeRO-3 has partitioned the weights. Use the trainer's own save, or call state_dict() inside "
                "deepspeed.zero.GatheredParameters(model.parameters()), which every rank must enter."
            )
        return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]


@contextmanager
def marking_empty_weights(names: Mapping[nn.Module, str]) -> Iterator[None]:
    with ExitStack() as patches:
        for module in filter(own_parameters, names):
            patches.enter_context(wrapped(module, "_save_to_state_dict", partial(_mark, module)))
        yield


def _mark(module: nn.Module, save: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
    save(destination, prefix, keep_vars)
    callers = (frame for frame in outwards(sys._getframe()) if frame.f_code.co_name in _SAVERS)
    if keep_vars or any(map(is_library, callers)):
        return
    for name, parameter in own_parameters(module):
        saved = destination.get(prefix + name)
        if saved is not None and not saved.numel() and getattr(parameter, "ds_numel", None):
            destination[prefix + name] = saved.as_subclass(_Partitioned)
