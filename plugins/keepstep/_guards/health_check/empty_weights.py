"""Under ZeRO-3 `state_dict()` gives an empty tensor for each weight, and saving those raises no error.

The call itself is often right, as for its keys, or for an adapter that has been gathered. So each empty
tensor is marked, and raises only when it is written out.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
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

# These are the trainers' and DeepSpeed's own saves, which keep the partitions elsewhere.
_SAVERS = ("module_state_dict", "lightning_module_state_dict")
# Every way of writing a tensor out, by pickle, safetensors or NumPy, calls one of these.
_WRITING = ("__reduce_ex__", "__deepcopy__", "data_ptr", "numpy", "storage", "untyped_storage")


class _Partitioned(Tensor):
    """An empty tensor that stands for a partitioned weight."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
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
            return function(args[0].as_subclass(Tensor), *args[1:], **kwargs)


def _is_under(*functions: str) -> bool:
    """Tells whether a library's function of such a name is on the stack."""
    frames = outwards(sys._getframe(1))
    return any(frame.f_code.co_name in functions and is_library(frame) for frame in frames)


@contextmanager
def marking_empty_weights(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Makes the state dicts of these modules hold marked tensors in place of the empty ones."""
    with ExitStack() as patches:
        for module in modules:
            if own_parameters(module):
                patches.enter_context(wrapped(module, "_save_to_state_dict", partial(_mark, module)))
        yield


def _mark(
    module: nn.Module, save: Callable[..., None], destination: dict[str, Tensor], prefix: str, keep_vars: bool
) -> None:
    save(destination, prefix, keep_vars)
    # With `keep_vars`, the caller gets the parameters themselves, and can still gather them.
    if keep_vars or _is_under(*_SAVERS):
        return
    for name, parameter in own_parameters(module):
        saved = destination.get(prefix + name)
        if saved is not None and saved.numel() == 0 and getattr(parameter, "ds_numel", None):
            destination[prefix + name] = saved.as_subclass(_Partitioned)
