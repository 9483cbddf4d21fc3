"""Guards `torch.nn.utils.clip_grad_norm_` on a sharded gradient, which it takes for the whole one.

Under FSDP1 each rank would clip by the norm of its own shard, so it is given the whole norm. Under ZeRO it
would not reach the gradient that the optimizer uses, so it is refused.
"""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grad

from keepstep._engines import FSDP1, Engine, Zero
from keepstep._errors import ConfigurationError
from keepstep._frames import calling_line
from keepstep._patching import require, wrapped
from keepstep._report import say

_TotalNorm = Callable[..., Tensor]


def guarding_clips(engine: Engine) -> AbstractContextManager[object]:
    """Does nothing under DDP, whose gradient is whole, or FSDP2, whose DTensors reduce their own norm."""
    wrapper: _TotalNorm
    if isinstance(engine, FSDP1):
        wrapper = _WholeNorm(engine).total_norm
    elif isinstance(engine, Zero):
        wrapper = partial(_refuse_under_zero, engine)
    else:
        return nullcontext()
    # `clip_grad_norm_` looks this helper up at each call, so a patch works however the user has imported it.
    require(clip_grad, "_get_total_norm")
    return wrapped(clip_grad, "_get_total_norm", wrapper)


class _Clip(NamedTuple):
    parameters: Sequence[Tensor]
    norm_type: float


def _clip_made_by(caller: FrameType) -> _Clip | None:
    """Reads the arguments of `clip_grad_norm_`. Its helper gets only gradients, which some ranks may lack."""
    if caller.f_code.co_name != "clip_grad_norm_":
        return None
    arguments = caller.f_locals
    # With no limit, the call only measures, perhaps on a single rank. A collective would then hang.
    if arguments["max_norm"] == math.inf:
        return None
    return _Clip(arguments["parameters"], float(arguments["norm_type"]))


class _WholeNorm:
    """Gives `clip_grad_norm_` the norm of the whole gradient under FSDP1, and says so once."""

    def __init__(self, engine: FSDP1) -> None:
        self._engine = engine
        self._has_told = False

    def total_norm(
        self, original: _TotalNorm, gradients: Iterable[Tensor], *args: object, **kwargs: object
    ) -> Tensor:
        """A clip of sharded parameters is collective, as FSDP1's own `clip_grad_norm_` is."""
        clip = _clip_made_by(sys._getframe(1))
        if clip is not None:
            whole = self._with_whole_norm(original, clip)
            if whole is not None:
                self._tell()
                gradients = whole
        return original(gradients, *args, **kwargs)

    def _with_whole_norm(self, norm_of: _TotalNorm, clip: _Clip) -> list[Tensor] | None:
        """Returns tensors whose norm is that of the whole gradient, or None if no part of it is sharded."""
        sharded = self._engine.sharded_parameters()
        whole: list[Tensor] = []
        shards: dict[tuple[dist.ProcessGroup, torch.device], list[Tensor]] = {}
        for parameter in clip.parameters:
            # A group gets its entry even where this rank has no gradient, because it must join the gather.
            if id(parameter) in sharded:
                gradients = shards.setdefault(sharded[id(parameter)], [])
            else:
                gradients = whole
            if parameter.grad is not None and parameter.grad.numel() > 0:
                gradients.append(parameter.grad)
        if not shards:
            return None

        # The norm of the shards' norms is the norm of them all.
        for (group, device), gradients in shards.items():
            norm = norm_of(gradients, clip.norm_type).to(device, torch.float32).reshape(1)
            norms = norm.new_empty(dist.get_world_size(group))
            dist.all_gather_into_tensor(norms, norm, group)
            whole.append(norms)
        return whole

    def _tell(self) -> None:
        if not self._has_told:
            self._has_told = True
            say(
                f"HealthCheck: clip_grad_norm_ at {calling_line()} would clip each of FSDP1's shards by its "
                "own norm. It now uses the whole gradient's."
            )


def _refuse_under_zero(engine: Zero, original: _TotalNorm, *args: object, **kwargs: object) -> Tensor:
    clip = _clip_made_by(sys._getframe(1))
    if clip is not None and _would_be_lost(clip, engine):
        raise ConfigurationError(
            f"clip_grad_norm_ at {calling_line()} cannot clip under {engine.name}, which keeps the "
            "averaged gradient in partitions of its own. Set gradient_clipping in DeepSpeed's config instead."
        )
    return original(*args, **kwargs)


def _would_be_lost(clip: _Clip, engine: Zero) -> bool:
    """Tells whether the user means to clip this engine's gradient, and nothing would."""
    if engine.stage == 0 or not engine.trains or engine.model.gradient_clipping():
        return False
    engines_ids = {id(parameter) for parameter in engine.model.parameters()}
    return any(id(parameter) in engines_ids for parameter in clip.parameters)
