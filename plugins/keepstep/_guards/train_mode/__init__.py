"""TrainMode: before each training forward, what trains is in train mode and what is held is in eval."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

import torch
from torch import Tensor, nn

from keepstep._config import Origin
from keepstep._engines import optimized_parameters, parameters_by_module
from keepstep._guards.base import Guard
from keepstep._guards.train_mode.chosen_modes import ChosenModes
from keepstep._guards.train_mode.eval_intent import EvalIntent
from keepstep._integrations.transformers import keep_to_torchs_kernels
from keepstep._patching import watch_calls, wrapped
from keepstep._report import listing, say, warn, with_argument
from keepstep._tree import ModuleTree, children, inside_compiled, read_all, unwrapped


class TrainMode(Guard):
    def set_up(self) -> None:
        # One for each of the user's start hooks that is running, since one may call another.
        self._start_hooks: list[ExitStack] = []
        self._intent = EvalIntent(self.options.keep_eval)
        self._chosen = ChosenModes()
        self._has_trained = False
        self._has_inferred = False  # whether a model has run in eval with no gradients
        self._only_warn = self.origin is Origin.INSTALLED
        self._tree = ModuleTree(self.host.model)
        self._frozen: list[Tensor] = []  # whose thawing could wake a module
        self._held: set[nn.Module] = set()
        self._settled: tuple[list[bool], object] | None = None
        self._told: set[tuple[int, bool]] = set()  # by id: the hash of a torchmetrics Metric changes
        self._in_step = self._generated = self._warned = False
        self._trainable: set[nn.Module] = set()
        self._hooks = self.cleanup.enter_context(ExitStack())
        self._hooks_after_generation = self.cleanup.enter_context(ExitStack())

    def model_ready(self) -> None:
        self._intent.check_patterns(self.host.model)
        trainable = self._observe()
        if not self._only_warn:  # before a sanity check compiles the model, or the hooks would recompile it
            self._watch_generation(trainable)

    def before_train_mode(self) -> None:
        self._observe()

    def _observe(self) -> set[nn.Module]:
        """Learns what the user holds in eval. Returns the modules that contain something to train."""
        self._tree = ModuleTree(self.host.model)
        owned = parameters_by_module(self._tree.modules)
        parameters = [parameter for own in owned.values() for parameter in own]
        learning = {parameter for parameter in parameters if parameter.requires_grad}
        # A teacher is often frozen just by being left out of the optimizer.
        learning = learning & optimized_parameters(self.host.optimizers()) or learning
        were_held = self._held
        # No `train()` from above leaves a module in train mode inside one that is in eval.
        for parent in (module for module in were_held if not module.training):
            for _, child in children(parent):
                if child.training and child in were_held:
                    self._intent.release(child.modules())
        self._held, trainable = self._intent.read(self.host.model, owned, learning)
        self._chosen.read(self.host.model, trainable, were_held | self._held)
        self._frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        self._settled = None
        return trainable

    def after_train_mode(self) -> None:
        before = self._modes()
        self._put_held_in_eval()
        self._tell(before)

    def before_forward(self) -> None:
        self._in_step, self._generated = True, False
        if not self._warned:
            self._repair()

    def after_backward(self) -> None:
        self._in_step = False
        self._has_trained = True
        self._hooks_after_generation.close()

    def _modes(self) -> list[bool]:
        return read_all(self._tree.modules, "training")

    def _what_trains(self) -> object:
        sizes = [len(g["params"]) for o in self.host.optimizers() for g in getattr(o, "param_groups", ())]
        return sizes, read_all(self._frozen if self._held else (), "requires_grad")

    def _repair(self, rehook: bool = True) -> None:
        if self._settled and not self._tree.is_stale():
            now = self._modes(), self._what_trains()
            if now[1] == self._settled[1] and all(now[0]) and self._held and not self._only_warn:
                self._put_held_in_eval()  # Composer calls train() after each microbatch that has metrics
                self._tell(now[0])
                now = self._modes(), now[1]
            if now == self._settled:
                return
        trainable = self._observe()
        before = self._modes()
        asleep = [m for m in self._tree.modules if not (m.training or m in self._held or m in self._chosen)]
        if self._only_warn:
            self._warn(asleep, trainable)
        else:
            if asleep:
                if not self._has_trained:
                    keep_to_torchs_kernels(asleep)
                chosen = [module for module in self._tree.modules if module in self._chosen]
                self.host.model.train()  # from the top, so that a model's own train() has the last word
                for module in chosen:
                    module.training = False
                self._chosen.note_awake(self.host.model)
            self._put_held_in_eval()
            self._tell(before)
            if rehook:
                self._watch_generation(trainable)
        self._settled = self._modes(), self._what_trains()

    def _put_held_in_eval(self) -> None:
        for module in self._tree.modules:
            if module.training and module in self._held:
                if self._held.issuperset(module.modules()):
                    module.eval()
                else:
                    module.training = False

    def _watch_generation(self, trainable: set[nn.Module]) -> None:
        self._hooks.close()
        compiled = inside_compiled(self._tree.modules)
        self._trainable = trainable - compiled
        models = {child for _, child in children(unwrapped(self.host.model))}
        generators = [m for m in self._trainable if m in models or hasattr(type(m), "generate")]
        watch_calls(self._hooks, generators, self._on_forward)
        held = _outermost([module for module in self._tree.modules if module in self._held])
        watch_calls(self._hooks, set(held) - compiled, self._on_held_forward)
        for module in set(held) - compiled:
            if not isinstance(module, torch.jit.ScriptModule):
                self._hooks.enter_context(wrapped(module, "train", partial(self._on_held_train, module)))

    def _on_held_train(
        self, module: nn.Module, train: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """A call of the module's own `train()` is meant. One that a parent hands down is not."""
        result = train(*args, **kwargs)
        if (
            module.training
            and not torch.compiler.is_compiling()
            and not _is_a_modules_train(sys._getframe(1))
        ):
            inside = set(module.modules())
            self._intent.release(inside)
            self._held -= inside
            self._settled = None
        return result

    def before_start_hook(self) -> None:
        hook = ExitStack()
        hook.enter_context(self._setting_up_training())
        self._start_hooks.append(hook)

    def after_start_hook(self) -> None:
        self._start_hooks.pop().close()

    @contextmanager
    def _setting_up_training(self) -> Iterator[None]:
        """Around a hook of the user's that prepares training. An `eval()` there is meant for that."""
        put_in_eval: list[nn.Module] = []

        def note(train: Callable[..., nn.Module], module: nn.Module, mode: bool = True) -> nn.Module:
            if not mode:
                put_in_eval.append(module)
            return train(module, mode)

        self._has_inferred = False
        with wrapped(nn.Module, "train", note):
            yield
        if put_in_eval and not self._has_inferred:  # otherwise it was for that pass, as to draw samples
            self._chosen.add(put_in_eval)

    def _on_held_forward(self, module: nn.Module, _: object) -> None:
        """Catches the user's own `train()` in the middle of a step."""
        if module.training and self._in_step:
            self.after_train_mode()

    def _on_forward(self, module: nn.Module, _: object) -> None:
        """Catches `eval()`, `generate()` and then the loss, all in one step."""
        self._has_inferred |= not (module.training or torch.is_grad_enabled())
        if module.training or not self._in_step or torch.is_grad_enabled() != self._generated:
            return
        self._generated = not self._generated
        self._hooks_after_generation.close()
        if self._generated:  # the loss may enter the model anywhere
            watch_calls(self._hooks_after_generation, self._trainable, self._on_forward)
        else:
            self._repair(rehook=False)

    def _labels(self, modules: Sequence[nn.Module]) -> list[str]:
        return [self._tree.label(module) for module in _outermost(modules)]

    def _tell(self, before: list[bool]) -> None:
        changed = [m for m, was in zip(self._tree.modules, before, strict=True) if m.training != was]
        changed = [m for m in changed if (id(m), m.training) not in self._told and unwrapped(m) is m]
        self._told.update((id(module), module.training) for module in changed)
        if woken := [module for module in changed if module.training]:
            held = self._labels([module for module in self._tree.modules if module in self._held])
            say(
                f"TrainMode: put {listing(self._labels(woken))} in train mode. "
                + (f"Left in eval: {listing(held)}. " if held else "")
                + "To hold modules in eval, name them in a list: "
                + with_argument("train_mode", "keep_eval", "names")
            )
        if slept := [module for module in changed if not module.training]:
            say(f"TrainMode: put {listing(self._labels(slept))} back in eval mode.")

    def _warn(self, asleep: Sequence[nn.Module], trainable: set[nn.Module]) -> None:
        if names := self._labels([module for module in asleep if module in trainable]):
            self._warned = True
            warn(
                f"Training in eval mode, so with no dropout and no gradient checkpointing: {listing(names)}. "
                "Nothing was changed. To repair it, add the TrainMode() callback or set KEEPSTEP=all."
            )


def _is_a_modules_train(frame: FrameType) -> bool:
    return frame.f_code.co_name == "train" and isinstance(frame.f_locals.get("self"), nn.Module)


def _outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    inside = {inner for module in modules for inner in module.modules() if inner is not module}
    return [module for module in modules if module not in inside]
