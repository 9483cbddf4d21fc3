"""How a model lies across the ranks, and which other distributed models a step may call."""

import gc
import math
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from keepstep._engines import FSDP2, find_engine, is_unit
from keepstep._engines.base import Engine
from keepstep._errors import UnsupportedError
from keepstep._heap import instances_of
from keepstep._patching import ModuleHook, before_forward
from keepstep._tree import ModuleTree


class Topology:
    """The guarded model's engine and ranks, for the length of one loop.

    A step may also call distributed models that no trainer tells of, such as a teacher or a critic. An
    abandoned attempt leaves their engines half way through a pass too, so `reset` covers them.
    """

    def __init__(self, model: nn.Module) -> None:
        self.engine = find_engine(model)
        groups_by_unit = self.engine.averaging_groups()
        sizes = [math.prod(map(dist.get_world_size, groups)) for groups in groups_by_unit]
        distinct_groups = {group for groups in groups_by_unit for group in groups}
        averaging = [dist.get_process_group_ranks(group) for group in distinct_groups]
        # So many ranks average a gradient. It is the fewest if units differ, and None if no engine averages.
        self.averaging_ranks = min(sizes, default=None)
        # For each tensor-parallel module, these ranks run it together, and so they hold the same data.
        self.same_data = _tensor_parallel_ranks(model, self.engine, averaging)
        # This is true on rank 0, and on the ranks that have other data for the same part of the model.
        spans_all = bool(sizes) and self.averaging_ranks == dist.get_world_size()
        self.averages_with_first = spans_all or any(0 in ranks for ranks in averaging)
        # This is true if no rank can run a forward pass alone.
        self.needs_peers = self.engine.gathers or bool(self.same_data)
        # These are the other models that can take a gradient, such as a critic.
        self.trained_beside: list[Engine] = []
        # For each of them, this has its `waiting_gradients` from when the window opened.
        self._had_gradients: dict[nn.Module, Sequence[object]] = {}
        self._called: set[nn.Module] = set()

    def require_data_parallel(self) -> None:
        """Raises UnsupportedError unless each rank has data of its own, and all average their gradients."""
        if self.same_data:
            name = next(iter(self.same_data))
            raise UnsupportedError(f"{name} is tensor parallel, so its forward has collectives of its own.")
        world_size = dist.get_world_size()
        if self.averaging_ranks not in (None, world_size):
            spans = f"{self.engine.name} spans {self.averaging_ranks} of {world_size} ranks"
            raise UnsupportedError(f"{spans}, as in tensor or pipeline parallelism.")

    def begin_training(self, cleanup: ExitStack) -> None:
        """Precedes a training loop whose passes keepstep runs."""
        self.engine.mend(cleanup)
        self._watch_others(cleanup)

    def _watch_others(self, cleanup: ExitStack) -> None:
        """Finds the other distributed models that train, with one search of all objects, and hooks them.

        Only a training loop needs it. The search cannot wait for a failure, nor for such a model's first
        call: a redo needs its buffers, attributes and gradients as they were before the window began.
        """
        # The references are weak, because holding the model of an earlier run would keep its memory.
        units = [weakref.ref(unit) for unit in _all_units()]
        if not any(map(_has_trainable_parameter, self._other_roots(_still_alive(units)))):
            return
        gc.collect()
        others = _engines_of(self._other_roots(_still_alive(units)))
        self.trained_beside = [engine for engine in others if _trains(engine)]
        for engine in self.trained_beside:
            notice = ModuleHook(torch.compiler.disable(self._on_call))
            cleanup.enter_context(before_forward(engine.model, notice))

    def _other_roots(self, units: Sequence[nn.Module]) -> list[nn.Module]:
        """Returns the units that are inside no other, and that share nothing with the guarded model."""
        if not units:
            return []
        own_parameters = set(self.engine.model.parameters())
        inner = {id(module) for unit in units for module in unit.modules() if module is not unit}
        inner.update(map(id, self.engine.model.modules()))
        outermost = [unit for unit in units if id(unit) not in inner]
        return [unit for unit in outermost if own_parameters.isdisjoint(unit.parameters())]

    def _on_call(self, model: nn.Module, *_: object) -> None:
        if torch.is_grad_enabled():
            self._called.add(model)

    @property
    def has_trained_others(self) -> bool:
        """Whether a model beside the guarded one has been called with gradients, in the latest window."""
        return bool(self._called)

    def open_window(self) -> None:
        """Notes which gradients the other models already have, since no redo would bring those back."""
        self._called.clear()
        for engine in self.trained_beside:
            self._had_gradients[engine.model] = engine.waiting_gradients(engine.model.parameters())

    def reset(self, training: bool, ranks: int) -> str:
        """Resets every engine after a failure that so many `ranks` share. It searches all objects.

        Returns why a redo would not be exact, or an empty string if it would.
        """
        others = _engines_of(self._other_roots(_all_units()))
        if dist.is_initialized() and ranks < dist.get_world_size():
            return self._reset_without_peers(training, others)
        self.engine.reset(training)
        problem = ""
        for other in others:
            if not training:
                other.reset(training=False)
            elif self._reset_in_training(other):
                problem = f"it has added to the gradients that another model under {other.name} already had."
        return problem

    def _reset_without_peers(self, training: bool, others: Sequence[Engine]) -> str:
        if training:
            self.engine.reset(training=True)
        else:
            self.engine.reset_alone()
        if any(other.gathers for other in others):
            return "this rank runs it alone, but may have called a sharded model."
        return ""

    def _reset_in_training(self, other: Engine) -> bool:
        """Keeps gradients that are older than the window. Returns whether the window may have spoilt them."""
        is_watched = other.model in self._had_gradients
        if is_watched:
            earlier = self._had_gradients[other.model]
        else:
            # The model was frozen or not yet made when the loop began, so any gradient may be an older one.
            earlier = other.waiting_gradients(other.model.parameters())
        if not any(earlier):
            other.reset(training=_trains(other))
            return False
        other.reset(training=False)
        return other.model in self._called or not is_watched


def is_distributed(model: nn.Module) -> bool:
    """Whether the model needs other ranks."""
    if any(map(is_unit, model.modules())):
        return True
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def _tensor_parallel_ranks(
    model: nn.Module, engine: Engine, averaging: Sequence[list[int]]
) -> dict[str, list[int]]:
    """Returns, by module name, the ranks over which a DTensor is spread for another reason than FSDP2."""
    names = ModuleTree(model).names
    sharded = {id(parameter) for module in names for _, parameter in FSDP2.parameters_taken_by(module)}
    found = {}
    for (module, _), (parameter, _) in engine.slots(names).items():
        if not isinstance(parameter, DTensor):
            continue
        for group in parameter.device_mesh.get_all_groups():
            ranks = dist.get_process_group_ranks(group)
            is_data_parallel = id(parameter) in sharded and ranks in averaging
            if len(ranks) > 1 and not is_data_parallel:
                found[names[module]] = ranks
    return found


def _all_units() -> list[nn.Module]:
    """Searches all objects of the process, which is slow."""
    if not dist.is_initialized():
        return []
    return [module for module in instances_of(nn.Module) if is_unit(module)]


def _still_alive(references: Sequence[weakref.ref[nn.Module]]) -> list[nn.Module]:
    modules = [reference() for reference in references]
    return [module for module in modules if module is not None]


def _engines_of(roots: Sequence[nn.Module]) -> list[Engine]:
    engines = []
    for root in roots:
        with suppress(UnsupportedError):
            engines.append(find_engine(root))
    return engines


def _has_trainable_parameter(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def _trains(engine: Engine) -> bool:
    try:
        engine.check_reset(training=True)
    except UnsupportedError:  # A DeepSpeed engine with no optimizer is one such case.
        return False
    return _has_trainable_parameter(engine.model)
