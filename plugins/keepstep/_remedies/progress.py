"""How far a pass had come when it failed. Only an attempt that follows a failure is watched."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn
from torch.utils import checkpoint

from keepstep._frames import outwards
from keepstep._patching import watch_calls
from keepstep._remedies.head.layers import find_heads
from keepstep._remedies.recomputing.calls import is_in_call
from keepstep._remedies.recomputing.units import Unit, find_units
from keepstep._tree import children, inside_compiled, unwrapped


def _entry_of(unit: Unit) -> nn.Module:
    """Returns the module that is called first when the unit runs."""
    if unit.layers is None:
        return unwrapped(unit.module)
    return children(unit.module)[unit.layers.start][1]


def _is_in_checkpoint() -> bool:
    """Only the stack tells that torch's checkpoint is running the caller."""
    return any(frame.f_globals is vars(checkpoint) for frame in outwards(inspect.currentframe()))


class Progress:
    """The remedies choose by it: how many blocks to recompute, and whether the head can be the cause."""

    def __init__(self, model: nn.Module) -> None:
        # Whether the latest pass was watched.
        self.is_known = False
        # How many units the model has, and the indices of those that the pass has entered.
        self.units = 0
        self.begun: set[int] = set()
        # For each repeated block, whether the user's own code had checkpointed it when it was last seen.
        self.checkpointed: dict[int, bool] = {}
        self._model = model
        # The blocks that have kept activations in this pass.
        self._keeping: set[int] = set()
        self._has_reached_the_head = False

    @property
    def has_missed_the_head(self) -> bool:
        return self.is_known and not self._has_reached_the_head

    @property
    def share(self) -> float:
        """The share of the units that the pass has entered. It is 1 if that is not known."""
        if not (self.is_known and self.begun):
            return 1.0
        return len(self.begun) / self.units

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds one pass."""
        units = find_units(self._model)
        self.units = len(units)
        self.begun = set()
        self._keeping = set()
        self._has_reached_the_head = False
        # A new hook would make a compiled model recompile.
        self.is_known = not inside_compiled(self._model.modules())
        with ExitStack() as hooks:
            if self.is_known:
                for index, unit in enumerate(units):
                    watch_calls(hooks, [_entry_of(unit)], partial(self._at_unit, index))
                    if unit.is_repeated:
                        layers = list(_entry_of(unit).modules())[1:]
                        watch_calls(hooks, layers, partial(self._in_block, index))
                watch_calls(hooks, find_heads(self._model), self._at_head)
            yield

    @contextmanager
    def watching_probes(self) -> Iterator[None]:
        """A probe of a few rows may run out at the head, which the whole batch has not come to."""
        calls: list[None] = []
        with ExitStack() as hooks:
            if self.is_known:
                watch_calls(hooks, find_heads(self._model), lambda *_: calls.append(None))
            try:
                yield
            except Exception:
                self._has_reached_the_head |= bool(calls)
                raise

    def _at_unit(self, index: int, *_: object) -> None:
        self.begun.add(index)

    def _in_block(self, index: int, *_: object) -> None:
        """It looks from a block's layers, as transformers checkpoints inside the block's own forward."""
        # keepstep's own checkpoint shows nothing of the user's.
        if is_in_call():
            return
        if torch.is_grad_enabled() and not _is_in_checkpoint():
            self._keeping.add(index)
        self.checkpointed[index] = index not in self._keeping

    def _at_head(self, *_: object) -> None:
        self._has_reached_the_head = True
