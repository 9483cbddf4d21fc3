"""Notices a gradient or a loss that is missing by mistake.

Lockstep fills in zeros for whatever a rank lacks. Without these checks, a run that would have failed at
once could go on for days and train nothing.
"""

import functools
import re
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from keepstep._distributed import Coordinator
from keepstep._engines import FSDP1, Engine, Slot, StandIn, bits, optimized_parameters
from keepstep._errors import NoGradientError
from keepstep._guards.lockstep.reentrant import DetachedCheckpoints
from keepstep._report import listing, warn
from keepstep._step import Host
from keepstep._tree import inside_compiled, join

# Hooking every parameter is slow, so only the first batches of a loop are watched.
_EARLY_BATCHES = 10
# Later, one in so many passes with a detached checkpoint is watched. A frozen tower has one in every pass.
_WATCH_EVERY = 50
# A loss whose graph has more nodes than this is taken to reach a weight.
_FEW_NODES = 32
# Engines wrap a module's outputs in these functions, which pass gradients on and train nothing themselves.
_PASSES_THROUGH = re.compile("DDPSink|(Pre|Post)BackwardFunction|BackwardHookFunction")


class Weight(NamedTuple):
    """A parameter as the user has named it."""

    name: str
    module: nn.Module
    parameter: Tensor  # as the optimizer knows it, which under FSDP1 may be flat


class GradientHooks:
    """Sees to which weights autograd gives a gradient on this rank, before a stand-in fills in zeros."""

    def __init__(self, engine: Engine, names: Mapping[nn.Module, str]) -> None:
        self.weights: list[Weight] = []  # in the same order on all ranks
        self.received: set[int] = set()  # the indices of the weights that have had a gradient in this pass
        self._engine = engine
        self._indices: dict[Hashable, int] = {}
        self._hooks = ExitStack()
        for (module, name), (parameter, _) in engine.slots(names).items():
            key = _key((module, name), parameter)
            if name != "_flat_param" and key not in self._indices:
                self._indices[key] = len(self.weights)
                self.weights.append(Weight(join(names.get(module, ""), name), module, parameter))

    def before_forward(self) -> None:
        self.received = set()
        self._hooks.enter_context(self._engine.watching_views(self._hook_view))

    def before_backward(self) -> None:
        """Hooks the leaves. It cannot do so earlier, because FSDP2 makes them when it first gathers."""
        for index, weight in enumerate(self.weights):
            leaf = self._engine.gradient_leaf(weight.parameter)
            if leaf is None or not leaf.is_leaf or nn.parameter.is_lazy(leaf):
                continue
            # After a pass with the adapter off, FSDP2's copy stays frozen until backward gathers it again.
            requires_grad = leaf.requires_grad
            if requires_grad or weight.parameter.requires_grad:
                leaf.requires_grad_()
                self._hooks.enter_context(leaf.register_post_accumulate_grad_hook(partial(self._note, index)))
                leaf.requires_grad_(requires_grad)

    def after_backward(self) -> None:
        """With no engine nothing fills in zeros, and the user's own backward may set `grad` directly."""
        if type(self._engine) is Engine:
            for index, weight in enumerate(self.weights):
                self._note(index, weight.parameter.grad)

    def remove(self) -> None:
        self._hooks.close()

    def _hook_view(self, slot: Slot, parameter: Tensor, view: Tensor) -> None:
        if view.requires_grad:
            index = self._indices[_key(slot, parameter)]
            self._hooks.enter_context(view.register_hook(partial(self._note, index)))

    def _note(self, index: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.received.add(index)


def _key(slot: Slot, parameter: Tensor) -> Hashable:
    """Tied parameters count once, and each part of a flat parameter counts on its own."""
    if FSDP1.is_flat(parameter):
        return slot
    return id(parameter)


class GradientWatch:
    """Raises for a run that trains nothing or has a detached checkpoint, and warns of unused weights."""

    def __init__(self, host: Host, coordinator: Coordinator, stand_in: StandIn) -> None:
        self._host = host
        self._coordinator = coordinator
        self._engine = stand_in.engine
        self._names = stand_in.names
        self._checkpoints = DetachedCheckpoints(stand_in.cleanup)
        self._was_resumed = host.step_count() > 0
        self._is_watching = False  # the pass in progress
        self._batches = 0
        self._passes_with_detached_checkpoint = 0
        self._detached_losses_in_a_row = 0
        self._has_warned = False
        self._has_had_loss = False
        # These have the indices of the weights that should have had a gradient in some watched pass, and of
        # those that have had one.
        self._expected: set[int] = set()
        self._received: set[int] = set()
        stand_in.cleanup.callback(self.abandon)

    @functools.cached_property
    def _hooks(self) -> GradientHooks:
        """They are made at the first pass, because FSDP2's lazy set-up may replace parameters."""
        return GradientHooks(self._engine, self._names)

    def before_forward(self) -> None:
        is_early = self._batches < _EARLY_BATCHES
        self._is_watching = is_early or self._passes_with_detached_checkpoint % _WATCH_EVERY == 1
        if self._is_watching:
            self._checkpoints.begin(self._modules_that_train)
            self._hooks.before_forward()
        else:
            self._checkpoints.begin(None)

    def before_backward(self, has_loss: bool) -> None:
        self._has_had_loss |= has_loss
        if self._checkpoints.has_occurred:
            self._passes_with_detached_checkpoint += 1
        self._checkpoints.stop_watching()
        if self._is_watching:
            self._hooks.before_backward()

    def losses_counted(self, any_has_loss: bool, is_detached: bool) -> None:
        """Raises on this rank alone. None is a deliberate skip, but a detached loss may be a late mistake."""
        if any_has_loss:
            self._detached_losses_in_a_row = 0
        elif is_detached:
            self._detached_losses_in_a_row += 1
        passes = self._detached_losses_in_a_row
        if passes and not self._has_warned:
            self._has_warned = True
            warn("No rank's loss is attached to the model, so this batch trains nothing.")
        if passes > _EARLY_BATCHES:
            raise NoGradientError(
                f"No rank has had a loss that is attached to the model in {passes} passes "
                "in a row. Look for a detach(), a no_grad(), or a model that is frozen as a whole."
            )

    def after_backward(self, meant_to_train: bool) -> None:
        """Raises on this rank alone if a detached checkpoint has cost a weight its gradient."""
        if not self._is_watching:
            return
        self.abandon()
        self._hooks.after_backward()
        expected = self._weights_that_train()
        self._expected |= expected
        self._received |= self._hooks.received
        if meant_to_train:
            self._check_checkpoints([self._hooks.weights[i] for i in sorted(expected - self._hooks.received)])

    def _check_checkpoints(self, without_gradient: list[Weight]) -> None:
        inside = self._checkpoints.inside
        lines = {module: line for outer, line in inside.items() for module in outer.modules()}
        lost = [weight for weight in without_gradient if weight.module in lines]
        if lost:
            raise NoGradientError(
                f"These parameters get no gradient: {listing([weight.name for weight in lost], 4)}. They run "
                f"in a reentrant checkpoint, called from {lines[lost[0].module]}, none of whose inputs "
                "requires a gradient. Pass use_reentrant=False, or call requires_grad_() on an input. "
                'For a transformers model: gradient_checkpointing_enable({"use_reentrant": False}).'
            )

    def abandon(self) -> None:
        """Stops watching the pass in progress."""
        self._checkpoints.stop_watching()
        if self._is_watching:
            self._is_watching = False
            self._hooks.remove()

    def batch_ended(self) -> None:
        """Collective."""
        self._batches += 1
        if self._batches == _EARLY_BATCHES:
            self._judge_early_batches(needs_loss=True)

    def loop_ended(self) -> None:
        """Collective. The few batches that a resume has left may all lack a loss by chance."""
        if 0 < self._batches < _EARLY_BATCHES:
            self._judge_early_batches(needs_loss=not self._was_resumed)

    def _judge_early_batches(self, needs_loss: bool) -> None:
        """Collective. One rank may lack a loss or a gradient on purpose, so only what all lack counts."""
        own = (self._has_had_loss, _mask_of(self._expected), _mask_of(self._received))
        had_loss = False
        expected = 0
        received = 0
        for its_loss, its_expected, its_received in self._coordinator.gather(own):
            had_loss |= its_loss
            expected |= its_expected
            received |= its_received
        batches = f"the first {self._batches} batches" if self._batches > 1 else "the first batch"
        if expected and needs_loss and not had_loss:
            raise NoGradientError(
                f"No rank has had a loss in {batches}, so this run trains nothing. The step has returned "
                "None, or a tensor that is not attached to the model. Look for a missing `return`, a "
                "detach() or a no_grad()."
            )
        missing = set(bits(expected & ~received))
        unused = [weight.name for index, weight in enumerate(self._hooks.weights) if index in missing]
        if unused and had_loss and self._coordinator.rank == 0:
            names = listing(unused, 20)
            warn(f"These trainable parameters got no gradient on any rank in {batches}: {names}.")

    def _weights_that_train(self) -> set[int]:
        """Returns their indices. A teacher is often frozen just by being left out of the optimizer."""
        weights = self._hooks.weights
        trainable = {index for index, weight in enumerate(weights) if weight.parameter.requires_grad}
        optimized = optimized_parameters(self._host.optimizers())
        in_optimizer = {index for index in trainable if weights[index].parameter in optimized}
        if in_optimizer:
            return in_optimizer
        return trainable  # The trainer knows no optimizer of this model.

    def _modules_that_train(self) -> list[nn.Module]:
        """It leaves out those inside a compiled region, where a new hook would cause a recompilation."""
        owners = {self._hooks.weights[index].module for index in self._weights_that_train()}
        compiled = inside_compiled(self._names)
        eager = [module for module in self._names if module not in compiled]
        return [module for module in eager if not owners.isdisjoint(module.modules())]


def _mask_of(indices: set[int]) -> int:
    return sum(1 << index for index in indices)


def is_attached(loss: Tensor) -> bool:
    """It is False only for a loss that certainly reaches no weight, like `tensor(0., requires_grad=True)`."""
    if not loss.requires_grad:
        return False
    if loss.grad_fn is None:
        return _may_train(loss)
    pending = [loss.grad_fn]
    for _ in range(_FEW_NODES):
        if not pending:
            return False
        node = pending.pop()
        # The backward of a custom function may train weights that are not in the graph.
        function = getattr(node, "_forward_cls", None)
        if function is not None and not _PASSES_THROUGH.search(function.__name__):
            return True
        if hasattr(node, "variable") and _may_train(node.variable):
            return True
        pending += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return True


def _may_train(leaf: Tensor) -> bool:
    """Whether a gradient for this leaf could change a weight. It cannot for a scalar that no user hooks."""
    if leaf.numel() > 1 or isinstance(leaf, nn.Parameter):
        return True
    if not leaf._backward_hooks:
        return False
    # A loss that caches gradients is a bare scalar too, and does the real backward in a hook.
    for hook in leaf._backward_hooks.values():
        function = getattr(hook, "func", hook)
        if not str(getattr(function, "__module__", "")).startswith(("torch.", "deepspeed.")):
            return True
    return False
