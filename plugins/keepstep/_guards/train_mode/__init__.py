"""TrainMode: before each training forward, what trains is in train mode and what is held is in eval.

A module in eval mode may be there for one of three reasons:

- It is *held*: it does not train, as a teacher does not, and must go back to eval after any `train()` from
  above. `eval_intent.py` finds those.
- It is *chosen*: it trains, but the user has singled it out for eval, so keepstep leaves it alone.
  `chosen_modes.py` finds those.
- It was left there by accident, as by `from_pretrained` or before `generate()`. Those are put in train mode.
"""

import enum
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from keepstep._config import Origin
from keepstep._engines import optimized_parameters, parameters_by_module
from keepstep._guards.base import Guard
from keepstep._guards.train_mode.chosen_modes import ChosenModes, EvalCalls
from keepstep._guards.train_mode.eval_intent import EvalIntent
from keepstep._guards.train_mode.messages import Messages, outermost
from keepstep._integrations.transformers import keep_to_torchs_kernels
from keepstep._patching import watch_calls, wrapped
from keepstep._tree import ModuleTree, children, inside_compiled, read_all, unwrapped


class _Phase(enum.Enum):
    BETWEEN_PASSES = enum.auto()
    IN_PASS = enum.auto()
    # The step has run the model in eval mode with no gradient, and has not computed its loss yet.
    AFTER_GENERATION = enum.auto()


class _Settled(NamedTuple):
    """The model as the last repair has left it. While nothing here changes, a step needs no repair."""

    modes: list[bool]
    what_trains: object


class TrainMode(Guard):
    """Puts the modes right before each pass. If it was only discovered, it warns once and changes nothing."""

    def set_up(self) -> None:
        self._only_warns = self.origin is Origin.INSTALLED
        self._intent = EvalIntent(self.options.keep_eval)
        self._chosen = ChosenModes()
        self._messages = Messages()
        self._phase = _Phase.BETWEEN_PASSES
        self._has_trained = False
        # There is one for each of the user's start hooks that is running, since one may call another.
        self._start_hooks: list[EvalCalls] = []
        # This notes a run in eval mode with no gradient, since the last of those hooks began.
        self._has_inferred = False

        self._tree = ModuleTree(self.host.model)
        self._held: set[nn.Module] = set()
        self._frozen: list[Tensor] = []
        self._settled: _Settled | None = None

        self._hookable: set[nn.Module] = set()
        self._hooks = self.cleanup.enter_context(ExitStack())
        self._hooks_after_generation = self.cleanup.enter_context(ExitStack())

    def model_ready(self) -> None:
        self._intent.check_patterns(self.host.model)
        trainable = self._observe()
        # The hooks must be there before a sanity check compiles the model, or they would recompile it.
        if not self._only_warns:
            self._install_hooks(trainable)

    def before_start_hook(self) -> None:
        self._has_inferred = False
        self._start_hooks.append(EvalCalls())

    def after_start_hook(self) -> None:
        """An `eval()` in a hook that prepares training is meant to last."""
        calls = self._start_hooks.pop()
        calls.close()
        # If the hook has also run the model, as to draw samples, then the `eval()` was only for that.
        if not self._has_inferred:
            self._chosen.add(calls.modules)

    def before_train_mode(self) -> None:
        self._observe()

    def after_train_mode(self) -> None:
        self._put_held_in_eval(self._modes())

    def before_forward(self) -> None:
        self._phase = _Phase.IN_PASS
        if not self._messages.has_warned:
            self._repair()

    def after_backward(self) -> None:
        self._phase = _Phase.BETWEEN_PASSES
        self._has_trained = True
        self._hooks_after_generation.close()

    # Reading the model.

    def _modes(self) -> list[bool]:
        return read_all(self._tree.modules, "training")

    def _what_trains(self) -> object:
        """Returns a value that changes when an optimizer gains parameters, or a held module thaws."""
        group_sizes = []
        for optimizer in self.host.optimizers():
            group_sizes += [len(group["params"]) for group in getattr(optimizer, "param_groups", ())]
        if not self._held:
            return group_sizes, []
        return group_sizes, read_all(self._frozen, "requires_grad")

    def _observe(self) -> set[nn.Module]:
        """Learns which modules are held or chosen. Returns those that contain something to train."""
        self._tree = ModuleTree(self.host.model)
        owned = parameters_by_module(self._tree.modules)
        parameters = [parameter for own in owned.values() for parameter in own]
        learning = {parameter for parameter in parameters if parameter.requires_grad}
        # A teacher is often frozen just by being left out of the optimizer.
        optimized = learning & optimized_parameters(self.host.optimizers())
        if optimized:
            learning = optimized

        were_held = self._held
        self._release_those_put_in_train_mode()
        self._held, trainable = self._intent.read(self.host.model, owned, learning)
        self._chosen.read(self.host.model, trainable, were_held | self._held)
        self._frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        self._settled = None
        return trainable

    def _release_those_put_in_train_mode(self) -> None:
        """No `train()` from above leaves a child in train mode and its parent in eval, so the user has."""
        for parent in self._held:
            if parent.training:
                continue
            for _, child in children(parent):
                if child.training and child in self._held:
                    self._intent.release(child.modules())

    # Changing the modes.

    def _repair(self, reinstalls_hooks: bool = True) -> None:
        if self._settle_cheaply():
            return
        trainable = self._observe()
        left_in_eval = [
            module
            for module in self._tree.modules
            if not (module.training or module in self._held or module in self._chosen)
        ]
        if self._only_warns:
            self._messages.warn_of_eval(self._tree, [each for each in left_in_eval if each in trainable])
        else:
            modes_before = self._modes()
            if left_in_eval:
                self._put_in_train_mode(left_in_eval)
            self._put_held_in_eval(modes_before)
            if reinstalls_hooks:
                self._install_hooks(trainable)
        self._settled = _Settled(self._modes(), self._what_trains())

    def _settle_cheaply(self) -> bool:
        """Tells whether the model is as the last repair left it. A healthy step goes no further than this."""
        if self._settled is None or self._tree.is_stale():
            return False
        modes = self._modes()
        what_trains = self._what_trains()
        if what_trains != self._settled.what_trains:
            return False
        # Composer calls `train()` after each microbatch that has metrics, too often for a whole repair.
        if self._held and not self._only_warns and all(modes):
            self._put_held_in_eval(modes)
            modes = self._modes()
        return self._settled == (modes, what_trains)

    def _put_in_train_mode(self, left_in_eval: list[nn.Module]) -> None:
        if not self._has_trained:
            keep_to_torchs_kernels(left_in_eval)
        chosen = [module for module in self._tree.modules if module in self._chosen]
        # The call starts from the top, so that a model's own `train()` has the last word.
        self.host.model.train()
        for module in chosen:
            module.training = False
        self._chosen.note_train_mode(self.host.model)

    def _put_held_in_eval(self, modes_before: list[bool]) -> None:
        """It ends every change of modes, and tells the user of all that differs from `modes_before`."""
        for module in self._tree.modules:
            if not (module.training and module in self._held):
                continue
            if self._held.issuperset(module.modules()):
                module.eval()
            else:
                module.training = False
        self._messages.tell_of_changes(self._tree, modes_before, self._held)

    # Noticing what the user's step does to the modes.

    def _install_hooks(self, trainable: set[nn.Module]) -> None:
        self._hooks.close()
        compiled = inside_compiled(self._tree.modules)
        self._hookable = trainable - compiled
        # A hook on every module would slow each step, so only those that a step may generate with have one.
        models = {child for _, child in children(unwrapped(self.host.model))}
        generators = [each for each in self._hookable if each in models or hasattr(type(each), "generate")]
        watch_calls(self._hooks, generators, self._on_forward)

        held = set(outermost([module for module in self._tree.modules if module in self._held])) - compiled
        watch_calls(self._hooks, held, self._on_held_forward)
        for module in held:
            if not isinstance(module, torch.jit.ScriptModule):
                self._hooks.enter_context(wrapped(module, "train", partial(self._on_held_train, module)))

    def _on_held_train(
        self, module: nn.Module, train: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """Releases a held module if the user calls its `train()`, but not if a parent hands that down."""
        result = train(*args, **kwargs)
        if not module.training or torch.compiler.is_compiling():
            return result
        if not _is_a_modules_train(sys._getframe(1)):
            inside = set(module.modules())
            self._intent.release(inside)
            self._held -= inside
            self._settled = None
        return result

    def _on_held_forward(self, module: nn.Module, _: object) -> None:
        """Undoes for the held modules a `train()` that the user has called in the middle of a step."""
        if module.training and self._phase is not _Phase.BETWEEN_PASSES:
            self._put_held_in_eval(self._modes())

    def _on_forward(self, module: nn.Module, _: object) -> None:
        """Catches a step that calls `eval()` and `generate()`, and then computes its loss still in eval."""
        if module.training:
            return
        if not torch.is_grad_enabled():
            self._has_inferred = True
            if self._phase is _Phase.IN_PASS:
                self._phase = _Phase.AFTER_GENERATION
                # The loss may enter the model anywhere, so for now every module that trains has this hook.
                self._hooks_after_generation.close()
                watch_calls(self._hooks_after_generation, self._hookable, self._on_forward)
        elif self._phase is _Phase.AFTER_GENERATION:
            self._phase = _Phase.IN_PASS
            self._hooks_after_generation.close()
            self._repair(reinstalls_hooks=False)


def _is_a_modules_train(frame: FrameType) -> bool:
    return frame.f_code.co_name == "train" and isinstance(frame.f_locals.get("self"), nn.Module)
