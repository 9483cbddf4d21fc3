"""One pass under Lockstep: forward, a meeting to count the losses, backward, and a closing meeting."""

from collections import Counter
from collections.abc import Hashable

import torch
from torch import Tensor

from keepstep._distributed.c10d.operators import OPERATORS
from keepstep._distributed.coordinator import Coordinator
from keepstep._engines.stand_ins.base import StandIn, bits
from keepstep._errors import UnsupportedError
from keepstep._frames import calling_line, calling_module
from keepstep._guards.lockstep.gradients import GradientWatch
from keepstep._guards.lockstep.losses import is_attached, placeholder
from keepstep._guards.lockstep.scheduler import Meeting, Scheduler, packed, some_and_all
from keepstep._report import listing, say
from keepstep._step.rules import Rules
from keepstep._tree import outermost

_CALM_PASSES = 100  # after which the engine gets its own prefetching back


class Passes(Rules):
    def __init__(
        self,
        coordinator: Coordinator,
        stand_in: StandIn,
        gradients: GradientWatch,
        skip_non_finite: bool,
        is_alone: bool,
    ) -> None:
        super().__init__()
        self.is_alone = is_alone  # no peer and no engine waits for this rank's backward
        self.accepts_none = False  # whether the trainer itself would run on with no loss at all
        self._gradients, self._meant_to_train = gradients, False
        self.may_discard = skip_non_finite
        self.scheduler = Scheduler(coordinator, stand_in)
        self.passes = self.divergent_passes = self._first_with_loss = 0
        self.divergence: Counter[str] = Counter()
        self._coordinator, self._stand_in = coordinator, stand_in
        stand_in.need = self.scheduler.need
        # For training and for evaluation: how many more regular passes end the managing of the engine.
        self._managed_for = {True: 0, False: 0}
        self._training = self._is_first = self._is_last = self._without_loss = False
        self._phase: str | None = None
        self._variant: Hashable = None
        self._unpaired = 0  # the user's collectives in backward, less those in forward that vouch for them
        self._last_purpose = self._backward_caller = ""
        self._diverged, self._is_regular = False, True

    def open_window(self) -> None:
        self.has_gradient, self._is_first = False, True

    def begin(self, training: bool, is_last: bool, without_loss: bool) -> None:
        stand_in, is_managed = self._stand_in, self._managed_for[training] > 0
        if stand_in.is_managed != is_managed:
            stand_in.manage(is_managed)
        # What an unmanaged engine gathers also depends on what the last pass and the optimizer left.
        history = None if is_managed else (self._training, training and self._is_first)
        self._variant = stand_in.variant(), history
        self._training, self._is_last, self._without_loss = training, is_last, without_loss
        self._diverged, self._is_regular, self.has_loss, self.is_discarded = False, True, True, False
        self._unpaired, self._last_purpose = 0, ""
        stand_in.begin(training)
        if training:
            self._gradients.before_forward()
        self._enter("forward", None)

    def _enter(self, phase: str, after: str | None) -> None:
        self._phase, backward = phase, phase == "backward"
        width = len(packed(0, len(self._stand_in.owners))) if backward else 2
        self.scheduler.begin((self._training, phase, after), self._variant, backward, width)
        self._stand_in.is_watching = True

    def _meet(self, purpose: str, payload: list[int] | None = None) -> Meeting:
        stand_in = self._stand_in
        stand_in.is_watching = False
        if self._phase == "backward":
            meeting = self.scheduler.meet(purpose, lambda: packed(stand_in.absent(), len(stand_in.owners)))
        else:
            meeting = self.scheduler.meet(purpose, lambda: payload or [0, 0])
        self._diverged |= meeting.diverged
        self._is_regular &= meeting.is_regular
        return meeting

    def on_collective(self, operator: str) -> None:
        """The user's own collectives cannot be served, so all ranks meet before each."""
        stand_in, phase = self._stand_in, self._phase
        if not (stand_in.is_watching and phase) or stand_in.is_reducing():
            return
        is_paired = operator in ("send", "recv_")
        label = "send or recv" if is_paired else OPERATORS[operator].label
        if phase == "forward":
            purpose = f"{label} in {calling_module(stand_in.names)}, forward"
        else:  # which names no module
            purpose = f"{label} in backward{stand_in.progress()}"
        if is_paired and purpose == self._last_purpose:  # ranks differ in how many they make
            return
        self._unpaired += 1 if phase == "backward" else -1
        self._last_purpose = purpose
        if phase == "backward" and self._unpaired > 0:
            self._backward_caller = calling_line()
        self._meet(purpose)
        self._enter(phase, purpose)

    def loss_factor(self, loss: Tensor | None, weight: int = 1) -> float:
        can_train = loss is not None and (loss.requires_grad if self.is_alone else is_attached(loss))
        self.has_loss = can_train and not self._without_loss
        if self.has_loss and self.may_discard and loss is not None and not torch.isfinite(loss).all():
            self.has_loss, self.is_discarded = False, True
        self._meant_to_train = loss is not None and self.has_loss == can_train
        if loss is None and self.accepts_none:
            self._gradients.abandon()
        self._gradients.before_backward(can_train)
        payloads = self._meet("the end of forward", [weight, self.has_loss]).payloads
        total, ranks = map(sum, zip(*payloads, strict=True))
        with_loss = sum(weight for weight, has_loss in payloads if has_loss)
        self.has_gradient |= ranks > 0
        self.is_uneven = ranks < len(payloads)
        self._first_with_loss = next((rank for rank, (_, has_loss) in enumerate(payloads) if has_loss), 0)
        self._is_regular &= not self.is_uneven
        self._gradients.losses_counted(ranks > 0, is_detached=loss is not None and not can_train)
        self._stand_in.begin_backward(self.has_loss)
        self._enter("backward", None)
        return (total / with_loss if with_loss else 1.0) if self.has_loss else 0.0

    def backward_target(self, loss: Tensor | None, share: float) -> Tensor | None:
        if factor := self.loss_factor(loss):
            return super().backward_target(loss, share * factor)
        return None if self.is_alone else placeholder(self._coordinator.device)

    def sit_out(self) -> None:
        self.has_loss = False

    def backward_ended(self) -> None:
        if self._phase != "backward":
            return
        self._stand_in.is_watching = False
        self._gradients.after_backward(self._meant_to_train)
        self._stand_in.end_backward(self.has_loss)
        some, every = some_and_all(self._meet("the end of backward").payloads)
        self.scheduler.diverging.update(self._stand_in.owners[index] for index in bits(some & ~every))
        if self._unpaired > 0 and (self._diverged or some != every):
            raise UnsupportedError(
                f"Lockstep cannot tell if the {self._last_purpose}, at {self._backward_caller}, is that of "
                f"one module on all ranks. They diverged at {listing(sorted(self.scheduler.diverging))}."
            )
        if self._first_with_loss:
            self._stand_in.take_buffers_from(self._first_with_loss)
        if self._is_last and not (self._diverged or self.is_uneven):
            self._coordinator.commit()
        self._is_first = False
        self._finish(every, some != every)

    def end(self) -> None:
        if self._phase == "forward":
            payloads = self._meet("the end of forward", [1, self.has_loss]).payloads
            self.is_uneven = not all(has_batch for _, has_batch in payloads)
            self._finish(0, False)
        self.backward_ended()

    def _finish(self, absent_everywhere: int, gradients_diverged: bool) -> None:
        stand_in, scheduler, training = self._stand_in, self.scheduler, self._training
        self._phase = None
        stand_in.finish(absent_everywhere, self._diverged or stand_in.is_managed or not self._is_regular)
        if self._diverged or scheduler.is_unpredictable or (stand_in.is_managed and not self._is_regular):
            self._managed_for[training] = _CALM_PASSES if stand_in.has_events else 0
        elif stand_in.is_managed:
            self._managed_for[training] -= 1
        self.passes += 1
        if self._diverged or gradients_diverged:
            self._note_divergence(scheduler.diverging)
        scheduler.diverging, scheduler.is_unpredictable = set(), False

    def _note_divergence(self, names: set[str]) -> None:
        self.divergent_passes += 1
        self.divergence.update(filter(None, names))
        if str(self.divergent_passes).strip("0") == "1":  # the 1st, the 10th, the 100th...
            say(f"Lockstep: {self.summary()}")

    def summary(self) -> str:
        counts = outermost(self.divergence, self._stand_in.names)
        modules = [f"{name} ({count})" for name, count in sorted(counts.items(), key=lambda i: (-i[1], i[0]))]
        where = f", at {listing(modules, 5)}" if modules else ""
        return f"ranks took different paths in {self.divergent_passes} of {self.passes} passes{where}."

    def abandon(self) -> None:
        """Ranks may have learnt different things from the failed attempt, so all start afresh."""
        self._phase, self._stand_in.is_watching = None, False
        self._managed_for, self._training = {True: 0, False: 0}, False
        self._stand_in.abandon()
        self._gradients.abandon()
        self.scheduler.forget()
        self.scheduler.diverging, self.scheduler.is_unpredictable = set(), False
