"""Surrounds a pass: forward, a meeting to count the losses, backward, and a closing meeting."""

import enum
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from keepstep._distributed import Redo
from keepstep._distributed.c10d.operators import OPERATORS
from keepstep._engines import StandIn, Zero, bits
from keepstep._errors import NonFiniteError, UnsupportedError
from keepstep._frames import calling_line, calling_module
from keepstep._guards.lockstep.gradients import GradientWatch, is_attached
from keepstep._guards.lockstep.scheduler import Meeting, Scheduler
from keepstep._guards.lockstep.skipping import Skipping
from keepstep._report import listing, say, warn
from keepstep._step import NO_BATCH, Host, LoopSetup, Microbatch, PassRunner, Result, Step, Window
from keepstep._step.passes import OnLoss
from keepstep._tree import outermost

_CALM_PASSES = 100  # after which the engine gets its own prefetching back

Phase = enum.Enum("Phase", "IDLE FORWARD BACKWARD")


class Loss(enum.Enum):
    """What this rank's pass has to offer."""

    USABLE = enum.auto()
    MISSING = enum.auto()  # no batch, None, or a tensor that is not attached to the model
    NOT_FINITE = enum.auto()
    WITHHELD = enum.auto()  # another microbatch of its batch had none


class LockstepPasses(PassRunner):
    def __init__(self, host: Host, setup: LoopSetup, stand_in: StandIn, skips_nan: bool) -> None:
        coordinator = setup.coordinator
        super().__init__(coordinator.device)
        self.can_skip = True
        self.meets_after_forward = True
        # DeepSpeed needs a backward pass for every batch, also on one rank.
        self.stands_in = coordinator.size > 1 or isinstance(stand_in.engine, Zero)
        self._coordinator, self._stand_in = coordinator, stand_in
        self.gradients = GradientWatch(host, coordinator, stand_in)
        self._accepts_none, self.skips_non_finite = host.spec.accepts_no_loss, skips_nan
        self.skipping = Skipping(self, stand_in)
        # Where nothing can fail after backward, the closing meeting can stand as the attempt's vote.
        self._ends_with_backward = not coordinator.any(setup.spec.acts_after_backward)
        self.scheduler = Scheduler(coordinator, stand_in)
        stand_in.need = self.scheduler.need
        self.passes = self.divergent_passes = self._first_with_loss = 0
        self.divergence: Counter[str] = Counter()
        self._left_out: WeakKeyDictionary[Step, Loss] = WeakKeyDictionary()
        self._bad_gradients = 0  # ranks that have one after the latest pass
        # For training and for evaluation: how many more regular passes end the managing of the engine.
        self._managed_for = {True: 0, False: 0}
        self._phase, self._loss, self._training, self._is_first = Phase.IDLE, Loss.USABLE, False, False

    def open_window(self, window: Window) -> None:
        window.has_loss = False
        self._is_first = True

    def _run_pass(self, window: Window, step: Step, microbatch: Microbatch, on_loss: OnLoss | None) -> Result:
        saved = window.saver.save() if self.skips_non_finite and window.is_training else None
        self._window, self._bad_gradients = window, 0
        if self.origins is not None:
            self.origins.forget()
        had_loss, self._rank_weight = self._loss is Loss.USABLE, step.spec.rank_weight
        self._loss = self._left_out.get(step, Loss.USABLE)
        is_only_pass = microbatch.is_first and microbatch.is_last
        self._may_commit = self._ends_with_backward and is_only_pass and not self.is_judged_later
        self._begin(window.is_training)
        result = super()._run_pass(window, step, microbatch, on_loss)
        if self._phase is Phase.FORWARD:
            meeting = self._meet("the end of forward", microbatch.batch is not NO_BATCH)
            self.is_uneven = False in meeting.first_ranks
            self._finish(0, False)
        self.backward_ended()
        if self._bad_gradients:
            self._redo_without_culprits(step)
        elif saved and microbatch.is_last:
            self.skipping.batch_passed()
        if not microbatch.is_first and had_loss != (self._loss is Loss.USABLE):
            warn("Only some parts of a split batch gave a loss, so this rank skips the whole batch.")
            self._left_out[step] = Loss.WITHHELD
            raise Redo
        if saved and self._loss is Loss.NOT_FINITE:
            saved.restore(with_random=False)
            saved.verify()
            return result._replace(logged=())
        return result

    def _redo_without_culprits(self, step: Step) -> NoReturn:
        """Collective."""
        was_watching, is_culprit = self.origins is not None, self.skipping.find_culprits()
        if is_culprit:
            self._left_out[step] = Loss.NOT_FINITE
        if was_watching and not any(map(any, self._coordinator.distinct([is_culprit]))):
            raise NonFiniteError(
                "A gradient is not finite, although each rank's own backward passes are. So skip_non_finite "
                "has no batch to leave out."
            )
        raise Redo

    def _begin(self, training: bool) -> None:
        stand_in, is_managed = self._stand_in, self._managed_for[training] > 0
        if stand_in.is_managed != is_managed:
            stand_in.manage(is_managed)
        # What an unmanaged engine gathers also depends on what the last pass and the optimizer left.
        history = None if is_managed else (self._training, training and self._is_first)
        self._variant: Hashable = stand_in.variant(), history
        self._training, self._diverged, self._is_regular = training, False, True
        # `_unpaired` counts the user's collectives in backward, less those in forward that vouch for them.
        self._unpaired, self._last_purpose, self._backward_caller = 0, "", ""
        self._coordinator.on_collective = self._on_collective
        stand_in.begin(training)
        if training:
            self.gradients.before_forward()
        self._enter(Phase.FORWARD, None)

    def _enter(self, phase: Phase, after: str | None) -> None:
        self._phase, backward = phase, phase is Phase.BACKWARD
        self.scheduler.begin((self._training, backward, after), self._variant, backward)
        self._stand_in.is_watching = True

    def _meet(self, purpose: str, yes: bool = False, sums: Sequence[int] = ()) -> Meeting:
        stand_in = self._stand_in
        stand_in.is_watching = False
        absent = stand_in.absent if self._phase is Phase.BACKWARD else int
        meeting = self.scheduler.meet(purpose, yes, sums, absent)
        self._diverged |= meeting.diverged
        self._is_regular &= meeting.is_regular
        return meeting

    def _on_collective(self, operator: str, number: int) -> int | None:
        """The user's own collectives cannot be served, so all ranks meet before each."""
        stand_in, phase = self._stand_in, self._phase
        if not stand_in.is_watching or phase is Phase.IDLE or stand_in.is_reducing():
            return None
        is_paired = operator in ("send", "recv_")
        label = "send or recv" if is_paired else OPERATORS[operator].label
        if phase is Phase.FORWARD:
            purpose = f"{label} in {calling_module(stand_in.names)}, forward"
        else:  # no module's call is on the stack in backward
            purpose = f"{label} in backward{stand_in.progress()}"
        if is_paired and purpose == self._last_purpose:  # ranks differ in how many they make
            return None
        self._unpaired += 1 if phase is Phase.BACKWARD else -1
        self._last_purpose = purpose
        if phase is Phase.BACKWARD and self._unpaired > 0:
            self._backward_caller = calling_line()
        (total,) = self._meet(purpose, sums=[number]).sums
        self._enter(phase, purpose)
        return total

    def loss_weight(self, loss: Tensor | None) -> float:
        can_train = loss is not None and (is_attached(loss) if self.stands_in else loss.requires_grad)
        if loss is None or not can_train:
            self._loss = Loss.MISSING
        elif self._loss is Loss.USABLE and self.skips_non_finite and not torch.isfinite(loss).all():
            self._loss = Loss.NOT_FINITE
        has_loss = self._loss is Loss.USABLE
        self._meant_to_train = loss is not None and has_loss == can_train
        if loss is None and self._accepts_none and not self.stands_in:
            self.gradients.abandon()
        self.gradients.before_backward(can_train)
        sums = self._rank_weight, self._rank_weight * has_loss, self._loss is Loss.NOT_FINITE
        meeting = self._meet("the end of forward", has_loss, sums)
        (total, with_loss, skipped), any_has_loss = meeting.sums, True in meeting.first_ranks
        self.skipping.losses_counted(any_has_loss, bool(skipped))
        self._window.has_loss |= any_has_loss
        self.is_uneven, self._first_with_loss = False in meeting.first_ranks, meeting.first_ranks.get(True, 0)
        self._is_regular &= not self.is_uneven
        self.gradients.losses_counted(any_has_loss, is_detached=loss is not None and not can_train)
        self._stand_in.begin_backward(has_loss)
        self._enter(Phase.BACKWARD, None)
        return (total / with_loss if with_loss else 1.0) if has_loss else 0.0

    def backward_ended(self) -> None:
        if self._phase is not Phase.BACKWARD:
            return
        self._stand_in.is_watching = False
        self.gradients.after_backward(self._meant_to_train)
        self._stand_in.end_backward(self._loss is Loss.USABLE)
        is_bad = self.skips_non_finite and self.skipping.has_bad_gradient(self._window)
        _, (self._bad_gradients,), some, every, _, _ = self._meet("the end of backward", sums=[is_bad])
        self.scheduler.diverging.update(self._stand_in.owners[index] for index in bits(some & ~every))
        if self._unpaired > 0 and (self._diverged or some != every):
            raise UnsupportedError(
                f"Lockstep cannot tell if the {self._last_purpose}, at {self._backward_caller}, is that of "
                f"one module on all ranks. They diverged at {listing(sorted(self.scheduler.diverging))}."
            )
        if self._first_with_loss:
            self._stand_in.take_buffers_from(self._first_with_loss)
        self._coordinator.is_committed = self._may_commit and not (
            self._diverged or self.is_uneven or self._bad_gradients
        )
        self._is_first = False
        self._finish(every, some != every)

    def _finish(self, absent_everywhere: int, gradients_diverged: bool) -> None:
        stand_in, scheduler, training = self._stand_in, self.scheduler, self._training
        self._phase, self._coordinator.on_collective = Phase.IDLE, None
        stand_in.finish(absent_everywhere, self._diverged or stand_in.is_managed or not self._is_regular)
        if self._diverged or scheduler.is_unpredictable or (stand_in.is_managed and not self._is_regular):
            self._managed_for[training] = _CALM_PASSES if stand_in.has_events else 0
        elif stand_in.is_managed:
            self._managed_for[training] -= 1
        self.passes += 1
        if self._diverged or gradients_diverged:
            self.divergent_passes += 1
            self.divergence.update(filter(None, scheduler.diverging))
            if str(self.divergent_passes).strip("0") == "1":  # the 1st, the 10th, the 100th...
                say(self._divergence())
        scheduler.diverging, scheduler.is_unpredictable = set(), False

    def metrics(self) -> dict[str, int]:
        # Where all ranks agree, they still serve what an earlier pass had put in the plan.
        served = self.scheduler.served if self.divergent_passes or self.skipped_batches else 0
        counts = {"divergent_passes": self.divergent_passes, "skipped_batches": self.skipped_batches}
        return counts | {"stand_ins": served}

    def summary(self) -> list[str]:
        skipped = f"Batches for which a rank had no data or no loss: {self.skipped_batches}."
        lines = [self._divergence()] if self.divergent_passes else []
        return [*lines, skipped] if self.skipped_batches else lines

    def _divergence(self) -> str:
        counts = outermost(self.divergence, self._stand_in.names)
        modules = [f"{name} ({count})" for name, count in sorted(counts.items(), key=lambda i: (-i[1], i[0]))]
        where = f", at {listing(modules, 5)}" if modules else ""
        how_often = f"{self.divergent_passes} of {self.passes} passes"
        return f"Lockstep: ranks took different paths in {how_often}{where}."

    def abandon(self) -> None:
        """Ranks may have learnt different things from the failed attempt, so all start afresh."""
        self._phase, self._stand_in.is_watching = Phase.IDLE, False
        self._managed_for, self._training = {True: 0, False: 0}, False
        self._stand_in.abandon()
        self.gradients.abandon()
        self.scheduler.forget()
