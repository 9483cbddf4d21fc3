"""Gradients that a step adds to weights outside the model, such as those of a loss.

A failure makes the engine drop the model's gradients, and the window's batches then run again. These weights
would get their gradients twice, so theirs must be dropped too. If they had some before the window, that
cannot be done without a copy, and whatever would use them raises instead.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._engines.base import optimized_parameters
from keepstep._engines.topology import Topology
from keepstep._errors import OutOfMemoryError
from keepstep._step.host import Host
from keepstep._step.state.optimizer.manual_updates import ManualUpdates
from keepstep._tensors import dense_values, local, version

# A stamp changes whenever a gradient does, and reading it does not sync the device.
_Stamp = tuple[int, int] | None


def _stamp_of(parameter: Tensor) -> _Stamp:
    if parameter.grad is None:
        return None
    return id(parameter.grad), version(local(parameter.grad))


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """A wrapper has no groups of its own, and the optimizer inside it is found too."""
    groups = vars(optimizer).get("param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


class OutsideGradients:
    """Follows the weights that belong to no engine, and to no optimizer of the trainer's."""

    def __init__(self, host: Host, topology: Topology) -> None:
        self._host = host
        self._topology = topology
        # For each optimizer of such weights, this has the ids of its other parameters.
        self._optimizers = WeakIdKeyDictionary()
        # For each weight with no optimizer, this says whether its gradient was other than zero before the
        # window added to it. The flag is a tensor on the device, and is read only after a failure.
        self._unoptimized = WeakIdKeyDictionary()
        # The remaining dicts go by the ids of the weights.
        self._stamps: dict[int, _Stamp] = {}
        # For each weight that the window has added to, this says whether it had no gradient before.
        self._had_none: dict[int, bool] = {}
        # This says whether a gradient still has an attempt in it that could not be taken back.
        self._is_spoilt: dict[int, bool] = {}
        self._problem = ""
        self._manual_updates = ManualUpdates()
        self._hooks = ExitStack()

    @property
    def has_added(self) -> bool:
        """Whether a batch of the latest window has added to any such gradient."""
        return bool(self._had_none)

    def _inside(self) -> set[int]:
        """Returns the ids of the weights whose gradients an engine drops."""
        engines = [self._topology.engine, *self._topology.trained_beside]
        optimizers = list(self._host.optimizers())
        inside: set[int] = set()
        for engine in engines:
            optimizers += engine.inner_optimizers(self._host.optimizers())
            inside.update(map(id, engine.model.parameters()))
        inside.update(map(id, optimized_parameters(optimizers)))
        return inside

    def follow(self, candidates: Iterable[Optimizer]) -> None:
        """Follows those of the optimizers that have parameters outside."""
        inside = self._inside()
        for optimizer in candidates:
            if optimizer in self._optimizers:
                continue
            own = set(map(id, _parameters_of(optimizer)))
            if not own <= inside:
                self._optimizers[optimizer] = own & inside

    def follow_weights(self, candidates: Sequence[Tensor], has_run: bool) -> None:
        """Follows those outside that have no optimizer. If the batch `has_run`, it may have added to them."""
        known = self._inside() | {id(each) for each, _ in self._parameters()}
        for weight in candidates:
            if id(weight) not in known:
                self._unoptimized[weight] = True
                if not has_run:
                    self._note_gradient(weight)
                    self._stamps[id(weight)] = _stamp_of(weight)

    def _note_gradient(self, weight: Tensor) -> None:
        if weight.grad is None:
            self._unoptimized[weight] = False
        else:
            self._unoptimized[weight] = dense_values(weight.grad).any()

    def _parameters(self) -> Iterator[tuple[Tensor, Optimizer | None]]:
        """Yields each weight that is followed, with its optimizer."""
        optimized = set()
        for optimizer, inside in self._optimizers.items():
            for parameter in _parameters_of(optimizer):
                if id(parameter) not in inside:
                    optimized.add(id(parameter))
                    yield parameter, optimizer
        for weight in list(self._unoptimized):
            if id(weight) not in optimized:
                yield weight, None

    def before_batch(self, opens_window: bool) -> None:
        """Notices gradients that the loop has used or cleared since the window's last batch."""
        self._manual_updates.check()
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
        """Notices which gradients the batch has added to."""
        for parameter, _ in self._parameters():
            key = id(parameter)
            stamp = _stamp_of(parameter)
            if stamp != self._stamps.get(key):
                # A weight that has only just been found may have had a gradient too.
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
            elif self._unoptimized[parameter]:
                self._manual_updates.forbid(parameter)
            elif parameter.grad is not None:
                parameter.grad.detach().zero_()
            self._stamps[key] = _stamp_of(parameter)
        return self._problem

    def _spoil(self, parameter: Tensor, optimizer: Optimizer) -> None:
        """Makes the optimizer's next step raise, unless the gradient has been cleared by then.

        It may never be used, as what a generator's loss adds to its discriminator is not.
        """
        if id(parameter) not in self._is_spoilt:
            self._hooks.enter_context(optimizer.register_step_pre_hook(partial(self._before_step, parameter)))
            if parameter.requires_grad:
                self._hooks.enter_context(parameter.register_hook(partial(self._notice_clearing, parameter)))
        self._is_spoilt[id(parameter)] = True

    def _notice_clearing(self, parameter: Tensor, *_: object) -> None:
        """Runs before anything is added to the gradient. It syncs the device while that is spoilt."""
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
            self._manual_updates.check()
