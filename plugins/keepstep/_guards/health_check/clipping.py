"""`torch.nn.utils.clip_grad_norm_` on a model whose gradient is sharded, and which it takes for whole."""

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils import clip_grad

from keepstep._engines import FSDP1, Engine, Zero
from keepstep._errors import ConfigurationError
from keepstep._frames import calling_line
from keepstep._patching import require, wrapped
from keepstep._report import say


def guarding_clips(engine: Engine) -> AbstractContextManager[object]:
    """Under DDP the gradient is whole, and FSDP2's DTensors reduce their norm by themselves."""
    if not isinstance(engine, FSDP1 | Zero):
        return nullcontext()
    require(clip_grad, "_get_total_norm")  # which is found however the user has imported its caller
    handler = _WholeNorm(engine) if isinstance(engine, FSDP1) else partial(_refuse, engine)
    return wrapped(clip_grad, "_get_total_norm", partial(_total_norm, handler))


def _total_norm(handler: Any, norm_of: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(1)
    given = caller.f_locals if caller.f_code.co_name == "clip_grad_norm_" else {}
    clips = given and given["max_norm"] != math.inf  # otherwise it only measures, perhaps on one rank
    whole = handler(norm_of, given["parameters"], float(given["norm_type"])) if clips else None
    return norm_of(gradients if whole is None else whole, *args, **kwargs)


class _WholeNorm:
    def __init__(self, engine: FSDP1) -> None:
        self._engine, self._has_told = engine, False

    def __call__(self, norm_of: Any, parameters: list[Tensor], order: float) -> list[Tensor] | None:
        """Tensors with the norm of the whole gradient. None if no part of it is sharded. Collective."""
        sharded, parts = self._engine.sharded_parameters(), dict[Any, list[Tensor]]()
        for parameter in parameters:
            own = parts.setdefault(sharded.get(id(parameter)), [])
            own += [] if parameter.grad is None or not parameter.grad.numel() else [parameter.grad]
        found = parts.pop(None, [])
        for (group, device), gradients in parts.items():
            norm = norm_of(gradients, order).to(device, torch.float32).reshape(1)
            dist.all_gather_into_tensor(norms := norm.new_empty(dist.get_world_size(group)), norm, group)
            found.append(norms)
        if parts and not self._has_told:
            self._has_told = True
            say(
                f"HealthCheck: clip_grad_norm_ at {calling_line()} would clip each of FSDP1's shards by its "
                "own norm. It now uses the whole gradient's."
            )
        return found if parts else None


def _refuse(engine: Zero, _: Any, parameters: list[Tensor], __: float) -> None:
    is_ours = not set(map(id, engine.model.parameters())).isdisjoint(map(id, parameters))
    if engine.stage and engine.trains and is_ours and not engine.model.gradient_clipping():
        raise ConfigurationError(
            f"clip_grad_norm_ at {calling_line()} cannot clip under {engine.name}, which keeps the "
            "averaged gradient in partitions of its own. Set gradient_clipping in DeepSpeed's config instead."
        )
