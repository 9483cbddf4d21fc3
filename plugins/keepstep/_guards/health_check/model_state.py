"""Looks at the weights and buffers themselves. It syncs the device, so a healthy step never does."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from keepstep._distributed import unless_out_of_memory
from keepstep._engines import Engine
from keepstep._step import Host
from keepstep._tensors import are_finite, is_plain, local
from keepstep._tree import ModuleTree, join

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SMALLEST_HALF = 2**-24


class ModelState:
    """Finds the tensors of a model that have ceased to be finite.

    It must be made before the first step. What is not finite by then is meant to be so, as a mask is.
    """

    def __init__(self, host: Host, engine: Engine) -> None:
        self._host = host
        self._engine = engine
        self._exempt = set(_not_finite(self._tensors(with_all_buffers=True)))

    def spoilt(self, with_all_buffers: bool = False) -> list[str]:
        """Names this rank's weights and running statistics that have ceased to be finite.

        Another buffer may hold a NaN that harms nothing, so it counts only in a run that has failed anyway.
        """
        return [name for name in _not_finite(self._tensors(with_all_buffers)) if name not in self._exempt]

    def _tensors(self, with_all_buffers: bool) -> dict[str, Tensor]:
        names = ModuleTree(self._host.model).names
        found = self._engine.own_weights(names)
        for module, path in names.items():
            if with_all_buffers or vars(module).get("track_running_stats"):
                for name, buffer in module._buffers.items():
                    if buffer is not None:
                        found[join(path, name)] = buffer
        return found

    def advice(self) -> str:
        """Returns an empty string, unless the weights' type is too narrow for the optimizer's `eps`."""
        for optimizer in self._engine.inner_optimizers(self._host.optimizers()):
            for group in optimizer.param_groups:
                eps = group.get("eps")
                is_half = any(each.dtype is torch.float16 and each.requires_grad for each in group["params"])
                if is_half and isinstance(eps, float) and 0 < eps < _SMALLEST_HALF:
                    return (
                        f"{type(optimizer).__name__} updates float16 weights with eps={eps:g}. In float16 "
                        "that is zero, as is the square of a small gradient, so the update divides by next "
                        "to nothing. Keep the weights that train in float32 or bfloat16."
                    )
        return ""


def _not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    readable = {}
    for name, tensor in tensors.items():
        if not _is_float(tensor):
            continue
        shard = local(tensor).detach()
        # An engine frees the memory of a tensor that it has gathered, and leaves its shape.
        if is_plain(shard) and shard.untyped_storage().nbytes() > 0:
            readable[name] = shard
    if not readable:
        return []

    # If the device has no room to narrow them down, the host looks at them all.
    suspects = list(readable)
    with unless_out_of_memory():
        flags = are_finite(list(readable.values())).tolist()
        suspects = [name for name, is_finite in zip(readable, flags, strict=True) if not is_finite]
    # The flags come from norms, which large finite values overflow too, so the host has the last word.
    return [name for name in suspects if not readable[name].cpu().isfinite().all()]


def _is_float(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.dtype in _FLOATS
