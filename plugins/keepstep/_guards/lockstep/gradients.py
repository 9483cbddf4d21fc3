"""Lockstep fills in for a missing gradient or loss, so it must notice when one is missing by mistake."""

import functools
import re
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from keepstep._distributed import Coordinator
from keepstep._engines import FSDP1, Engine, Slot, StandIn, optimized_parameters
from keepstep._errors import NoGradientError
from keepstep._guards.lockstep.reentrant import CutCheckpoints
from keepstep._report import listing, warn
from keepstep._step import Host
from keepstep._tree import inside_compiled, join

_EARLY_BATCHES = 10
_WATCH_EVERY = 50  # passes with a checkpoint that is cut off. A frozen tower has those on every step.
_FEW_NODES = 32
# What engines wrap a module's outputs in.
_PASSES_THROUGH = re.compile("DDPSink|(Pre|Post)BackwardFunction|BackwardHookFunction")


class Weight(NamedTuple):
    name: str
    module: nn.Module
    parameter: Tensor  # what the optimizer knows, which under FSDP1 may be flat


class Arrivals(ExitStack):
    """Sees which parameters autograd gives a gradient on this rank, before an engine fills in zeros."""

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
        for index, (_, _, parameter) in enumerate(self.weights):
            leaf = self._engine.gradient_leaf(parameter)
            if leaf is None or not leaf.is_leaf or nn.parameter.is_lazy(leaf):
                continue
            # After a pass with the adapter off, FSDP2's copy stays frozen until backward gathers it again.
            if (requires_grad := leaf.requires_grad) or parameter.requires_grad:
                leaf.requires_grad_()
                self.enter_context(leaf.register_post_accumulate_grad_hook(partial(self._note, index)))
                leaf.requires_grad_(requires_grad)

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


class GradientWatch:
    def __init__(self, host: Host, coordinator: Coordinator, stand_in: StandIn) -> None:
        self._host, self._coordinator, self._was_resumed = host, coordinator, host.step_count() > 0
        self._engine, self._names = stand_in.engine, stand_in.names
        self._checkpoints = CutCheckpoints(stand_in.cleanup)
        self._batches = self._cut_passes = self._detached_passes = 0
        self._is_watching = self._has_had_loss = self._has_warned = False
        self._watched: set[int] = set()
        self._arrived: set[int] = set()
        stand_in.cleanup.callback(self.abandon)

    @functools.cached_property
    def _arrivals(self) -> Arrivals:
        """Made at the first pass, because FSDP2's lazy set-up may replace parameters."""
        return Arrivals(self._engine, self._names)

    def before_forward(self) -> None:
        self._is_watching = self._batches < _EARLY_BATCHES or self._cut_passes % _WATCH_EVERY == 1
        self._checkpoints.begin(self._modules_that_train if self._is_watching else None)
        if self._is_watching:
            self._arrivals.before_forward()

    def before_backward(self, has_loss: bool) -> None:
        self._has_had_loss |= has_loss
        self._cut_passes += self._checkpoints.has_occurred
        self._checkpoints.stop_watching()
        if self._is_watching:
            self._arrivals.before_backward()

    def losses_counted(self, any_has_loss: bool, is_detached: bool) -> None:
        """Raises on this rank alone. None is a deliberate skip, but a detached loss may be a late mistake."""
        self._detached_passes = 0 if any_has_loss else self._detached_passes + is_detached
        if self._detached_passes and not self._has_warned:
            self._has_warned = True
            warn("No rank's loss is attached to the model, so this batch trains nothing.")
        if self._detached_passes > _EARLY_BATCHES:
            raise NoGradientError(
                f"No rank has had a loss that is attached to the model in {self._detached_passes} passes "
                "in a row. Look for a detach(), a no_grad(), or a model that is frozen as a whole."
            )

    def after_backward(self, meant_to_train: bool) -> None:
        """Raises on this rank alone."""
        if not self._is_watching:
            return
        self.abandon()
        self._arrivals.after_backward()
        training, weights = self._training(), self._arrivals.weights
        self._watched |= training
        self._arrived |= self._arrivals.arrived
        cut = {m: line for outer, line in self._checkpoints.inside.items() for m in outer.modules()}
        lost = [weights[i] for i in sorted(training - self._arrivals.arrived) if weights[i].module in cut]
        if lost and meant_to_train:
            raise NoGradientError(
                f"These parameters get no gradient: {listing([weight.name for weight in lost], 4)}. They run "
                f"in a reentrant checkpoint, called from {cut[lost[0].module]}, none of whose inputs "
                "requires a gradient. Pass use_reentrant=False, or call requires_grad_() on an input. "
                'For a transformers model: gradient_checkpointing_enable({"use_reentrant": False}).'
            )

    def abandon(self) -> None:
        self._checkpoints.stop_watching()
        if self._is_watching:
            self._is_watching = False
            self._arrivals.close()

    def batch_ended(self) -> None:
        """Collective."""
        self._batches += 1
        if self._batches == _EARLY_BATCHES:
            self._judge(needs_loss=True)

    def loop_ended(self) -> None:
        """Collective. The few batches that a resume has left may all lack a loss by chance."""
        if 0 < self._batches < _EARLY_BATCHES:
            self._judge(needs_loss=not self._was_resumed)

    def _judge(self, needs_loss: bool) -> None:
        own = self._has_had_loss, sum(1 << i for i in self._watched), sum(1 << i for i in self._arrived)
        columns = zip(*self._coordinator.gather(own), strict=True)
        had_loss, watched, arrived = (functools.reduce(int.__or__, column) for column in columns)
        batches = f"the first {self._batches} batches" if self._batches > 1 else "the first batch"
        if watched and needs_loss and not had_loss:
            raise NoGradientError(
                f"No rank has had a loss in {batches}, so this run trains nothing. The step has returned "
                "None, or a tensor that is not attached to the model. Look for a missing `return`, a "
                "detach() or a no_grad()."
            )
        unused = [w.name for i, w in enumerate(self._arrivals.weights) if (watched & ~arrived) >> i & 1]
        if unused and had_loss and self._coordinator.rank == 0:
            names = listing(unused, 20)
            warn(f"These trainable parameters got no gradient on any rank in {batches}: {names}.")

    def _training(self) -> set[int]:
        """A teacher is often frozen just by being left out of the optimizer."""
        optimized, weights = optimized_parameters(self._host.optimizers()), self._arrivals.weights
        learning = {index for index, weight in enumerate(weights) if weight.parameter.requires_grad}
        return {index for index in learning if weights[index].parameter in optimized} or learning

    def _modules_that_train(self) -> list[nn.Module]:
        owners = {self._arrivals.weights[index].module for index in self._training()}
        compiled = inside_compiled(self._names)
        return [m for m in self._names if m not in compiled and not owners.isdisjoint(m.modules())]


def is_attached(loss: Tensor) -> bool:
    """False only if it certainly reaches no weight, like `tensor(0., requires_grad=True)`."""
    if not loss.requires_grad:
        return False
    if loss.grad_fn is None:
        return _may_train(loss)
    pending: list[Any] = [loss.grad_fn]
    for _ in range(_FEW_NODES):
        if not pending:
            return False
        node = pending.pop()
        function = getattr(node, "_forward_cls", None)
        if function is not None and not _PASSES_THROUGH.search(function.__name__):
            return True
        if hasattr(node, "variable") and _may_train(node.variable):
            return True
        pending += filter(None, map(itemgetter(0), node.next_functions))
    return True


def _may_train(leaf: Tensor) -> bool:
    """A loss that caches gradients is a bare leaf too, and does the real backward in a hook."""
    if leaf.numel() > 1 or isinstance(leaf, nn.Parameter):
        return True
    hooks = (getattr(hook, "func", hook) for hook in (leaf._backward_hooks or {}).values())
    return any(
        not str(getattr(hook, "__module__", "")).startswith(("torch.", "deepspeed.")) for hook in hooks
    )
