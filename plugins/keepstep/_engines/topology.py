"""How a model lies across the ranks, and which other distributed models a step may call."""

import gc
import math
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
    def __init__(self, model: nn.Module) -> None:
        self.engine = find_engine(model)
        units = self.engine.averaging_groups()
        # How many ranks average a gradient: the fewest, if units differ. None if no engine averages.
        self.averaging_ranks = min((math.prod(map(dist.get_world_size, u)) for u in units), default=None)
        # For each tensor-parallel module, the ranks that run it together, and so hold the same data.
        self.same_data: dict[str, list[int]] = {}
        averaging = [dist.get_process_group_ranks(group) for group in set[dist.ProcessGroup]().union(*units)]
        names = ModuleTree(model).names
        sharded = {id(parameter) for module in names for _, parameter in FSDP2.parameters_taken_by(module)}
        for (module, _), (parameter, _) in self.engine.slots(names).items():
            groups = parameter.device_mesh.get_all_groups() if isinstance(parameter, DTensor) else []
            for ranks in map(dist.get_process_group_ranks, groups):
                if len(ranks) > 1 and not (id(parameter) in sharded and ranks in averaging):
                    self.same_data[names[module]] = ranks
        # Whether this rank has other data than rank 0, and the same part of the model. True on rank 0 too.
        spans_all = bool(units) and self.averaging_ranks == dist.get_world_size()
        self.averages_with_first = spans_all or any(0 in ranks for ranks in averaging)
        self.needs_peers = self.engine.gathers or bool(self.same_data)  # in a forward pass
        self.trained_beside: list[Engine] = []  # other models that can take a gradient, such as a critic
        self._had_gradients: dict[nn.Module, Sequence[object]] = {}
        self._called: set[nn.Module] = set()

    def require_data_parallel(self) -> None:
        """Raises UnsupportedError unless each rank has data of its own, and all average their gradients."""
        for name in self.same_data:
            raise UnsupportedError(f"{name} is tensor parallel, so its forward has collectives of its own.")
        if self.averaging_ranks not in (None, world := dist.get_world_size()):
            spans = f"{self.engine.name} spans {self.averaging_ranks} of {world} ranks"
            raise UnsupportedError(f"{spans}, as in tensor or pipeline parallelism.")

    def other_engines(self) -> list[Engine]:
        """No trainer tells of a teacher or a reference model, so this searches all objects. It is slow."""
        if not dist.is_initialized():
            return []
        own = set(self.engine.model.parameters())
        units = list(filter(is_unit, instances_of(nn.Module)))
        inner = {id(module) for unit in units for module in unit.modules() if module is not unit}
        inner |= set(map(id, self.engine.model.modules()))
        found = []
        for root in (unit for unit in units if id(unit) not in inner and own.isdisjoint(unit.parameters())):
            with suppress(UnsupportedError):
                found.append(find_engine(root))
        return found

    def watch_others(self, cleanup: ExitStack) -> None:
        if self.other_engines():
            gc.collect()  # holding on to the model of an earlier run would keep its memory
            self.trained_beside = [engine for engine in self.other_engines() if _trains(engine)]
        for engine in self.trained_beside:
            notice = ModuleHook(torch.compiler.disable(self._on_call))
            cleanup.enter_context(before_forward(engine.model, notice))

    def _on_call(self, model: nn.Module, *_: object) -> None:
        if torch.is_grad_enabled():
            self._called.add(model)

    @property
    def has_trained_others(self) -> bool:
        """Whether a model beside the guarded one has been called with gradients, in the latest window."""
        return bool(self._called)

    def open_window(self) -> None:
        self._called.clear()
        for engine in self.trained_beside:
            self._had_gradients[engine.model] = engine.waiting_gradients(engine.model.parameters())

    def reset(self, training: bool, ranks: int) -> str:
        """Resets every engine, on so many ranks. Returns why a redo would not be exact, if it would not."""
        others, problem = self.other_engines(), ""
        if dist.is_initialized() and ranks < dist.get_world_size():
            self.engine.reset(training) if training else self.engine.reset_alone()
            is_risky = any(other.gathers for other in others)
            return "this rank runs it alone, but may have called a sharded model." if is_risky else ""
        self.engine.reset(training)
        for other in others:
            earlier = self._had_gradients.get(other.model)
            keeps = training and any(earlier or other.waiting_gradients(other.model.parameters()))
            if keeps and (other.model in self._called or not earlier):
                problem = f"it has added to the gradients that another model under {other.name} already had."
            other.reset(training and not keeps and _trains(other))
        return problem


def is_distributed(model: nn.Module) -> bool:
    """Whether the model needs other ranks."""
    return any(map(is_unit, model.modules())) or any(isinstance(p, DTensor) for p in model.parameters())


def _trains(engine: Engine) -> bool:
    with suppress(UnsupportedError):  # as for a DeepSpeed engine that has no optimizer
        engine.check_reset(training=True)
        return any(parameter.requires_grad for parameter in engine.model.parameters())
    return False
