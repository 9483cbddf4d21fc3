"""Gradients that a step adds to weights outside the model, such as those of a loss."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._engines.base import optimized_parameters
from keepstep._engines.topology import Topology
from keepstep._errors import OutOfMemoryError
from keepstep._step.host import Host
from keepstep._step.state.optimizer.manual_updates import HandUpdates
from keepstep._tensors import dense_values, local, version

_Stamp = tuple[int, int] | None  # changes whenever a gradient does


def _stamp_of(parameter: Tensor) -> _Stamp:
    if parameter.grad is None:
        return None
    return id(parameter.grad), version(local(parameter.grad))


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """A wrapper has no groups of its own, and the optimizer inside it is found too."""
    return [each for group in vars(optimizer).get("param_groups", ()) for each in group["params"]]


class OutsideGradients:
    """Of weights that belong to no engine, and to no optimizer of the trainer's."""

    def __init__(self, host: Host, topology: Topology) -> None:
        self._host = host
        self._topology = topology
        # For each such optimizer, the ids of those of its parameters that are not outside.
        self._optimizers = WeakIdKeyDictionary()
        # For each weight with no optimizer, whether its gradient was other than zero before the window added
        # to it. That is a tensor on the device, and is read only after a failure.
        self._loose = WeakIdKeyDictionary()
        self._stamps: dict[int, _Stamp] = {}
        # For each parameter that the window's batches have added to, whether it had no gradient before.
        self._had_none: dict[int, bool] = {}
        self._problem = ""
        # By id, whether a parameter's gradient still has an attempt that could not be taken back.
        self._is_spoilt: dict[int, bool] = {}
        self._hand_updates = HandUpdates()
        self._hooks = ExitStack()

    @property
    def has_added(self) -> bool:
        """Whether a batch of the latest window has."""
        return bool(self._had_none)

    def _inside(self) -> set[int]:
        engines = [self._topology.engine, *self._topology.trained_beside]
        optimizers: list[Any] = list(self._host.optimizers())
        optimizers += [each for engine in engines for each in engine.stepping(self._host.optimizers())]
        models = (engine.model.parameters() for engine in engines)
        return set(map(id, chain(optimized_parameters(optimizers), *models)))

    def follow(self, candidates: Iterable[Optimizer]) -> None:
        """Those of them that have parameters outside."""
        inside = self._inside()
        for each in candidates:
            if each not in self._optimizers:
                own = set(map(id, _parameters_of(each)))
                if not own <= inside:
                    self._optimizers[each] = own & inside

    def follow_weights(self, candidates: Sequence[Tensor], has_run: bool) -> None:
        """Those outside that have no optimizer. If the batch `has_run`, it may have added to them."""
        known = self._inside() | {id(each) for each, _ in self._parameters()}
        for weight in candidates:
            if id(weight) not in known:
                self._loose[weight] = True
                if not has_run:
                    self._note_gradient(weight)
                    self._stamps[id(weight)] = _stamp_of(weight)

    def _note_gradient(self, weight: Tensor) -> None:
        self._loose[weight] = weight.grad is not None and dense_values(weight.grad).any()

    def _parameters(self) -> Iterator[tuple[Tensor, Optimizer | None]]:
        optimized = set()
        for optimizer, inside in self._optimizers.items():
            for parameter in _parameters_of(optimizer):
                if id(parameter) not in inside:
                    optimized.add(id(parameter))
                    yield parameter, optimizer
        for weight in list(self._loose):
            if id(weight) not in optimized:
                yield weight, None

    def before_batch(self, opens_window: bool) -> None:
        self._hand_updates.check()
        if opens_window:
            self._had_none.clear()
            self._problem = ""
        stamps = {}
        for parameter, optimizer in self._parameters():
            key = id(parameter)
            stamps[key] = _stamp_of(parameter)
            if key not in self._had_none:
                if optimizer is None:
                    self._note_gradient(parameter)
            elif stamps[key] != self._stamps.get(key):
                owner = "a weight with no optimizer"
                if optimizer is not None:
                    owner = f"another optimizer ({type(optimizer).__name__})"
                self._problem = (
                    f"it adds to the gradients of {owner}, which have been used or cleared between two "
                    "batches of this accumulation window."
                )
        self._stamps = stamps

    def after_passes(self) -> None:
        for parameter, _ in self._parameters():
            key = id(parameter)
            stamp = _stamp_of(parameter)
            if stamp != self._stamps.get(key):
                # One that has only just been found may have had a gradient too.
                self._had_none.setdefault(key, self._stamps.get(key, stamp) is None)
                self._stamps[key] = stamp

    def drop(self) -> str:
        """Takes back what the window has added. Returns why a redo would not be exact, if it would not."""
        self.after_passes()
        for parameter, optimizer in self._parameters():
            key = id(parameter)
            if key not in self._had_none:
                continue
            if self._had_none[key]:
                parameter.grad = None
            elif optimizer is not None:
                self._spoil(parameter, optimizer)
            elif self._loose[parameter]:
                self._hand_updates.forbid(parameter)
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()
            self._stamps[key] = _stamp_of(parameter)
        return self._problem

    def _spoil(self, parameter: Tensor, optimizer: Optimizer) -> None:
        """The gradient may never be used, as what a generator's loss adds to its discriminator is not."""
        if id(parameter) not in self._is_spoilt:
            self._hooks.enter_context(optimizer.register_step_pre_hook(partial(self._before_step, parameter)))
            if parameter.requires_grad:
                self._hooks.enter_context(parameter.register_hook(partial(self._notice_clearing, parameter)))
        self._is_spoilt[id(parameter)] = True

    def _notice_clearing(self, parameter: Tensor, *_: object) -> None:
        """Before anything is added to the gradient. It syncs the device while that is spoilt."""
        if self._is_spoilt[id(parameter)]:
            gradient = parameter.grad
            self._is_spoilt[id(parameter)] = gradient is not None and bool(dense_values(gradient).any())

    def _before_step(self, parameter: Tensor, optimizer: Optimizer, *_: object) -> None:
        self._notice_clearing(parameter)
        if self._is_spoilt[id(parameter)]:
            raise OutOfMemoryError(
                f"{type(optimizer).__name__} cannot step: an attempt that was abandoned has added to "
                "gradients that it may have had already. Make it before the first batch, and call its "
                "zero_grad(set_to_none=True) before each accumulation window."
            )

    def __enter__(self) -> "OutsideGradients":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._hooks.close()
        if kind is None:
            self._hand_updates.check()
