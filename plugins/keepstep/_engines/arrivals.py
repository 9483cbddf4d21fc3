"""Sees which parameters autograd gives a gradient on this rank, before an engine fills in zeros."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from keepstep._engines.base import Engine, require
from keepstep._engines.fsdp1 import FSDP1
from keepstep._engines.fsdp2 import FSDP2
from keepstep._engines.slots import Slot, slots
from keepstep._patching import never_compiled, wrapped
from keepstep._tree import join


class Weight(NamedTuple):
    name: str
    module: nn.Module
    parameter: Tensor  # what the optimizer knows, which under FSDP1 may be flat


class Arrivals:
    def __init__(self, engine: Engine, names: Mapping[nn.Module, str]) -> None:
        self.weights: list[Weight] = []  # in the same order on all ranks
        self.arrived: set[int] = set()  # in this pass, as indices of `weights`
        self._indices: dict[Hashable, int] = {}
        self._hooks, self._has_no_engine = ExitStack(), type(engine) is Engine
        self._handles = engine.handles if isinstance(engine, FSDP1) else []
        groups = engine.groups if isinstance(engine, FSDP2) else []
        self._sharded = {id(state.sharded_param): state for group in groups for state in group.fsdp_params}
        for (module, name), (parameter, _) in slots(engine, names).items():
            key = _key((module, name), parameter)
            if name != "_flat_param" and key not in self._indices:
                self._indices[key] = len(self.weights)
                self.weights.append(Weight(join(names.get(module, ""), name), module, parameter))
        self._flattened = {index for handle in self._handles for index in self._indices_in(handle)}

    @staticmethod
    def check(engine: Engine) -> None:
        for handle in engine.handles[:1] if isinstance(engine, FSDP1) else ():
            require(handle, ["_get_unflat_views"], "this torch")

    def before_forward(self) -> None:
        self.arrived = set()
        for handle in self._handles:
            self._hooks.enter_context(wrapped(handle, "_get_unflat_views", partial(self._hook_views, handle)))

    def before_backward(self) -> None:
        """Not earlier, because FSDP2 makes the parameter that takes the gradient when it first gathers."""
        for index, (_, _, leaf) in enumerate(self.weights):
            if id(leaf) in self._sharded:
                leaf = getattr(self._sharded[id(leaf)], "_unsharded_param", leaf)
            if (
                leaf.requires_grad
                and leaf.is_leaf
                and not (index in self._flattened or nn.parameter.is_lazy(leaf))
            ):
                self._hooks.enter_context(leaf.register_post_accumulate_grad_hook(partial(self._note, index)))

    def after_backward(self) -> None:
        """With no engine nothing fills in zeros, and the user's own backward may set `grad` directly."""
        if self._has_no_engine:
            self.arrived |= {i for i, weight in enumerate(self.weights) if weight.parameter.grad is not None}

    def close(self) -> None:
        self._hooks.close()

    def _indices_in(self, handle: Any) -> list[int]:
        flat = handle.flat_param
        return [
            self._indices[_key((info.module, info.param_name), flat._params[place] if flat._params else flat)]
            for place, info in enumerate(flat._param_infos)
        ]

    @never_compiled
    def _hook_views(self, handle: Any, unflatten: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """FSDP1 gives a whole unit a gradient, so only the views of its flat parameter tell the parts."""
        views = list(unflatten(*args, **kwargs))
        for index, view in zip(self._indices_in(handle), views, strict=True):
            if view.requires_grad:
                self._hooks.enter_context(view.register_hook(partial(self._note, index)))
        return views

    def _note(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.arrived.add(index)


def _key(slot: Slot, parameter: Tensor) -> Hashable:
    """Tied parameters are one, and the parts of a flat one are many."""
    return slot if hasattr(parameter, "_param_infos") else id(parameter)
