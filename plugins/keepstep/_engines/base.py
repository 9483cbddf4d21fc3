"""The interface of an engine, and the engine of a model that nothing wraps."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from keepstep._errors import UnsupportedError


class Engine:
    name = "no engine"
    gathers = False  # whether a forward pass needs the other ranks
    swaps_parameters = False  # whether it puts parameters in and out of modules all the time

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def frozen_for_good(self) -> set[Tensor]:
        """The parameters that the engine will not train, even if they thaw. Ask before the first step."""
        return set()

    def check_splitting(self) -> None:
        """Raises UnsupportedError if a training step cannot be split, or abandoned and redone."""

    def prepare(self, training: bool) -> None:
        """Does the lazy set-up that would be left half done by an abandoned step. Collective."""

    def accumulating(self) -> AbstractContextManager[object]:
        """Around a forward and backward pass that is not the last of its batch."""
        return nullcontext()

    def reset(self, training: bool) -> None:
        """Returns to "between steps" from any point of one, and after training drops all gradients.

        Every rank calls it, with nothing in flight. It issues no collective.
        """
        if training:
            self.model.zero_grad(set_to_none=True)

    def reset_alone(self) -> None:
        """Like `reset` after an evaluation step, while the other ranks go on. Only if nothing `gathers`."""

    def skip_step(self) -> None:
        """In place of an optimizer step for which no rank has a gradient."""

    def is_mid_window(self) -> bool | None:
        """Whether gradients of earlier batches await a step. None unless the engine counts batches."""
        return None

    def closes_window(self) -> bool | None:
        return None


def outermost_units(model: nn.Module, is_unit: Callable[[nn.Module], bool]) -> list[Any]:
    """There may be several: Composer shards each child of the model on its own."""
    if is_unit(model):
        return [model]
    return list(dict.fromkeys(unit for child in model.children() for unit in outermost_units(child, is_unit)))


def require(owner: object, names: Iterable[str], library: str) -> None:
    """Probes private names at start-up, so that no guard finds one missing in the middle of a failure."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        kind = getattr(owner, "__name__", type(owner).__name__)
        raise UnsupportedError(f"{kind} has no {', '.join(missing)} in {library}. See the tested versions.")


def require_whole_world(ranks: int, engine: str) -> None:
    if ranks != dist.get_world_size():
        raise UnsupportedError(
            f"{engine} spans {ranks} of {dist.get_world_size()} ranks, as in tensor or pipeline parallelism."
        )
