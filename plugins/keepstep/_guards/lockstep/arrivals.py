"""Sees which parameters autograd gives a gradient on this rank, before an engine fills in zeros."""

from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from keepstep._engines import FSDP1, Engine, Slot
from keepstep._tree import join


class Weight(NamedTuple):
    name: str
    module: nn.Module
    parameter: Tensor  # what the optimizer knows, which under FSDP1 may be flat


class Arrivals(ExitStack):
    def __init__(self, engine: Engine, names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.weights: list[Weight] = []  # in the same order on all ranks
        self.arrived: set[int] = set()  # in this pass, as indices of `weights`
        self._engine, self._indices = engine, dict[Hashable, int]()
        for (module, name), (parameter, _) in engine.slots(names).items():
            if name != "_flat_param" and (key := _key((module, name), parameter)) not in self._indices:
                self._indices[key] = len(self.weights)
                self.weights.append(Weight(join(names.get(module, ""), name), module, parameter))

    def before_forward(self) -> None:
        self.arrived = set()
        self.enter_context(self._engine.watching_views(self._hook_view))

    def before_backward(self) -> None:
        """Not earlier, because FSDP2 makes the parameter that takes the gradient when it first gathers."""
        for index, leaf in enumerate(self._engine.gradient_leaf(each.parameter) for each in self.weights):
            if leaf is not None and leaf.requires_grad and leaf.is_leaf and not nn.parameter.is_lazy(leaf):
                self.enter_context(leaf.register_post_accumulate_grad_hook(partial(self._note, index)))

    def after_backward(self) -> None:
        """With no engine nothing fills in zeros, and the user's own backward may set `grad` directly."""
        if type(self._engine) is Engine:
            self.arrived |= {i for i, weight in enumerate(self.weights) if weight.parameter.grad is not None}

    def _hook_view(self, slot: Slot, parameter: Tensor, view: Tensor) -> None:
        if view.requires_grad:
            self.enter_context(view.register_hook(partial(self._note, self._indices[_key(slot, parameter)])))

    def _note(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.arrived.add(index)


def _key(slot: Slot, parameter: Tensor) -> Hashable:
    """Tied parameters count once, and each part of a flat parameter counts on its own."""
    return slot if FSDP1.is_flat(parameter) else id(parameter)
