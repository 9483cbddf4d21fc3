"""A pass under Lockstep: forward, a meeting to count the losses, backward, and a closing meeting.

Between two meetings the scheduler has each rank take part in the engine's collectives that only its peers
need. While ranks diverge, the engine is *managed*: it does not prefetch, since that assumes equal paths.
"""

import enum
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from keepstep._distributed import InvalidAttempt
from keepstep._engines import StandIn, Zero, bits
from keepstep._errors import NonFiniteError
from keepstep._guards.lockstep import padded_steps
from keepstep._guards.lockstep.divergence import DivergenceCount
from keepstep._guards.lockstep.gradients import GradientWatch, is_attached
from keepstep._guards.lockstep.scheduler import Meeting, Scheduler
from keepstep._guards.lockstep.skipping import Skipping
from keepstep._guards.lockstep.user_collectives import UserCollectives
from keepstep._report import warn
from keepstep._step import NO_BATCH, Host, LoopSetup, Microbatch, PassRunner, Result, Step, Window
from keepstep._step.passes import OnLoss

# After so many regular passes, the engine gets its own prefetching back.
_CALM_PASSES = 100


class Phase(enum.Enum):
    IDLE = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()


class Loss(enum.Enum):
    """What this rank's pass has to offer."""

    USABLE = enum.auto()
    # It has no batch, or its step has returned None or a tensor that is not attached to the model.
    MISSING = enum.auto()
    NOT_FINITE = enum.auto()
    # Another microbatch of its batch had none, so the whole batch is left out.
    WITHHELD = enum.auto()


@dataclass
class _Pass:
    """What is known of the pass that is running."""

    window: Window
    rank_weight: int
    loss: Loss
    # Whether its closing meeting may stand as the attempt's vote, which saves an exchange.
    may_commit: bool
    # The engine's state that decides which events the pass will need.
    variant: Hashable
    user_collectives: UserCollectives
    # Whether ranks have needed different events, and whether all have needed just the learnt schedule.
    has_diverged: bool = False
    is_regular: bool = True
    # Whether the user's step has returned a loss that it expects gradients from.
    means_to_train: bool = False
    first_rank_with_loss: int = 0
    has_bad_gradient_anywhere: bool = False


class LockstepPasses(PassRunner):
    def __init__(self, host: Host, setup: LoopSetup, stand_in: StandIn, skips_non_finite: bool) -> None:
        coordinator = setup.coordinator
        super().__init__(coordinator.device)
        self.can_skip = True
        self.skips_non_finite = skips_non_finite
        self.meets_after_forward = True
        # DeepSpeed needs a backward pass for every batch, also on one rank.
        self.stands_in = coordinator.size > 1 or isinstance(stand_in.engine, Zero)
        self.gradients = GradientWatch(host, coordinator, stand_in)
        self.skipping = Skipping(self, stand_in)

        self._coordinator = coordinator
        self._stand_in = stand_in
        self._accepts_no_loss = host.spec.accepts_no_loss
        self._ends_with_backward = not coordinator.any(setup.spec.acts_after_backward)
        self._scheduler = Scheduler(coordinator, stand_in)
        stand_in.need = self._scheduler.need
        self._divergence = DivergenceCount(stand_in.names)
        # The batches that a redo leaves out on this rank, each with the reason.
        self._left_out: WeakKeyDictionary[Step, Loss] = WeakKeyDictionary()
        # For training and for evaluation, the regular passes that remain until the engine is left alone.
        self._managed_for = {True: 0, False: 0}
        self._phase = Phase.IDLE
        self._pass: _Pass
        # These tell of the passes before.
        self._had_loss = True
        self._was_training = False
        self._opens_window = False

    def open_window(self, window: Window) -> None:
        window.has_loss = False
        self._opens_window = True

    def _run_pass(self, window: Window, step: Step, microbatch: Microbatch, on_loss: OnLoss | None) -> Result:
        # A batch that is left out for its NaN must not leave that in a buffer.
        before = None
        if self.skips_non_finite and window.is_training:
            before = window.saver.save()
        current = self._begin(window, step, microbatch)
        result = super()._run_pass(window, step, microbatch, on_loss)
        if self._phase is Phase.FORWARD:
            # An evaluation or a probe has no backward, so this is its only meeting.
            meeting = self._meet("the end of forward", microbatch.batch is not NO_BATCH)
            self.is_uneven = False in meeting.first_ranks
            self._finish(absent_everywhere=0, gradients_diverged=False)
        self.backward_ended()

        had_loss = self._had_loss
        self._had_loss = current.loss is Loss.USABLE
        if current.has_bad_gradient_anywhere:
            self._redo_without_culprits(step)
        if before and microbatch.is_last:
            self.skipping.batch_passed()
        if not microbatch.is_first and had_loss != self._had_loss:
            warn("Only some parts of a split batch gave a loss, so this rank skips the whole batch.")
            self._left_out[step] = Loss.WITHHELD
            raise InvalidAttempt
        if before and current.loss is Loss.NOT_FINITE:
            before.restore(with_random=False)
            before.verify()
            return result._replace(logged=())
        return result

    @contextmanager
    def around_manual(self, window: Window, batch: object) -> Iterator[bool]:
        """A manual step has no single forward and backward to stand in for. Only its data is evened out."""
        if self._stand_in.is_managed:
            self._stand_in.manage(False)
        ranks = self._coordinator
        has_batch = batch is not NO_BATCH
        (with_batch,) = ranks.vote(None, [has_batch], kind="batches").sums
        self.is_uneven = with_batch < ranks.size
        if with_batch in (0, ranks.size):
            yield with_batch > 0
            return
        weight = 0.0
        if has_batch:
            weight = ranks.size / with_batch
        with padded_steps.weighted(weight, window, ranks):
            yield True

    def _begin(self, window: Window, step: Step, microbatch: Microbatch) -> _Pass:
        if self.origins is not None:
            self.origins.forget()
        stand_in = self._stand_in
        is_managed = self._managed_for[window.is_training] > 0
        if stand_in.is_managed != is_managed:
            stand_in.manage(is_managed)
        # What an unmanaged engine gathers also depends on what the last pass and the optimizer have left.
        history = None
        if not is_managed:
            history = self._was_training, window.is_training and self._opens_window
        self._was_training = window.is_training

        is_only_pass = microbatch.is_first and microbatch.is_last
        self._pass = _Pass(
            window,
            step.spec.rank_weight,
            loss=self._left_out.get(step, Loss.USABLE),
            may_commit=self._ends_with_backward and is_only_pass and not self.is_judged_later,
            variant=(stand_in.variant(), history),
            user_collectives=UserCollectives(stand_in),
        )
        self._coordinator.on_collective = self._on_collective
        stand_in.begin(window.is_training)
        if window.is_training:
            self.gradients.before_forward()
        self._enter(Phase.FORWARD, after=None)
        return self._pass

    def _enter(self, phase: Phase, after: str | None) -> None:
        """Begins the stretch up to the next meeting. `after` is the user's collective that precedes it."""
        self._phase = phase
        is_backward = phase is Phase.BACKWARD
        stretch = self._pass.window.is_training, is_backward, after
        self._scheduler.begin(stretch, self._pass.variant, is_backward)
        self._stand_in.is_watching = True

    def _meet(self, purpose: str, yes: bool = False, sums: Sequence[int] = ()) -> Meeting:
        self._stand_in.is_watching = False
        meeting = self._scheduler.meet(purpose, yes, sums, self._absent_gradients)
        self._pass.has_diverged |= meeting.diverged
        self._pass.is_regular &= meeting.is_regular
        return meeting

    def _absent_gradients(self) -> int:
        if self._phase is Phase.BACKWARD:
            return self._stand_in.absent()
        return 0

    def _on_collective(self, operator: str, number: int) -> int | None:
        """Has the ranks meet before a collective of the user's, and returns the sum of their numbers."""
        phase = self._phase
        if not self._stand_in.is_watching or phase is Phase.IDLE or self._stand_in.is_reducing():
            return None
        purpose = self._pass.user_collectives.purpose_of(operator, phase is Phase.BACKWARD)
        if purpose is None:
            return None
        (total,) = self._meet(purpose, sums=[number]).sums
        self._enter(phase, after=purpose)
        return total

    def loss_weight(self, loss: Tensor | None) -> float:
        current = self._pass
        can_train = self._can_train(loss)
        if loss is None or not can_train:
            current.loss = Loss.MISSING
        elif current.loss is Loss.USABLE and self.skips_non_finite and not torch.isfinite(loss).all():
            current.loss = Loss.NOT_FINITE
        has_loss = current.loss is Loss.USABLE
        # A loss that keepstep itself leaves out is no sign of gradients that are missing by mistake.
        current.means_to_train = loss is not None and has_loss == can_train
        if loss is None and self._accepts_no_loss and not self.stands_in:
            self.gradients.abandon()
        self.gradients.before_backward(can_train)

        sums = current.rank_weight, current.rank_weight * has_loss, current.loss is Loss.NOT_FINITE
        meeting = self._meet("the end of forward", has_loss, sums)
        total_weight, weight_with_loss, skipped = meeting.sums
        any_has_loss = True in meeting.first_ranks
        self.skipping.losses_counted(any_has_loss, bool(skipped))
        current.window.has_loss |= any_has_loss
        self.is_uneven = False in meeting.first_ranks
        current.first_rank_with_loss = meeting.first_ranks.get(True, 0)
        current.is_regular &= not self.is_uneven
        self.gradients.losses_counted(any_has_loss, is_detached=loss is not None and not can_train)

        self._stand_in.begin_backward(has_loss)
        self._enter(Phase.BACKWARD, after=None)
        if not has_loss:
            return 0.0
        if not weight_with_loss:
            return 1.0
        # The engine averages over all ranks, but the mean must be over those that have a loss.
        return total_weight / weight_with_loss

    def _can_train(self, loss: Tensor | None) -> bool:
        if loss is None:
            return False
        if self.stands_in:
            return is_attached(loss)
        return loss.requires_grad

    def backward_ended(self) -> None:
        if self._phase is not Phase.BACKWARD:
            return
        current = self._pass
        stand_in = self._stand_in
        stand_in.is_watching = False
        self.gradients.after_backward(current.means_to_train)
        stand_in.end_backward(current.loss is Loss.USABLE)
        is_bad = self.skips_non_finite and self.skipping.has_bad_gradient(current.window)

        # The meeting's masks have a bit for each gradient that a rank lacks.
        meeting = self._meet("the end of backward", sums=[is_bad])
        current.has_bad_gradient_anywhere = any(meeting.sums)
        absent_on_some = meeting.some & ~meeting.every
        self._scheduler.diverging.update(stand_in.owners[index] for index in bits(absent_on_some))
        if current.has_diverged or absent_on_some:
            current.user_collectives.refuse_unpaired(self._scheduler.diverging)
        if current.first_rank_with_loss:
            stand_in.take_buffers_from(current.first_rank_with_loss)
        has_more_to_do = current.has_diverged or self.is_uneven or current.has_bad_gradient_anywhere
        self._coordinator.is_committed = current.may_commit and not has_more_to_do
        self._opens_window = False
        self._finish(meeting.every, gradients_diverged=bool(absent_on_some))

    def _finish(self, absent_everywhere: int, gradients_diverged: bool) -> None:
        current = self._pass
        stand_in = self._stand_in
        scheduler = self._scheduler
        self._phase = Phase.IDLE
        self._coordinator.on_collective = None
        stand_in.finish(
            absent_everywhere, current.has_diverged or stand_in.is_managed or not current.is_regular
        )

        is_training = current.window.is_training
        is_still_irregular = stand_in.is_managed and not current.is_regular
        if current.has_diverged or scheduler.is_unpredictable or is_still_irregular:
            if stand_in.has_events:
                self._managed_for[is_training] = _CALM_PASSES
        elif stand_in.is_managed:
            self._managed_for[is_training] -= 1

        if current.has_diverged or gradients_diverged:
            self._divergence.count_divergent_pass(scheduler.diverging)
        else:
            self._divergence.count_equal_pass()
        scheduler.diverging = set()
        scheduler.is_unpredictable = False

    def _redo_without_culprits(self, step: Step) -> NoReturn:
        """Fails the attempt, so that the next finds or leaves out the batches with a NaN. Collective."""
        was_watching = self.origins is not None
        is_culprit = self.skipping.find_culprits()
        if is_culprit:
            self._left_out[step] = Loss.NOT_FINITE
        if was_watching and not self._coordinator.any(is_culprit):
            raise NonFiniteError(
                "A gradient is not finite, although each rank's own backward passes are. So skip_non_finite "
                "has no batch to leave out."
            )
        raise InvalidAttempt

    def abandon(self) -> None:
        """Ranks may have learnt different things from the failed attempt, so all start afresh."""
        self._phase = Phase.IDLE
        self._managed_for = {True: 0, False: 0}
        self._was_training = False
        self._stand_in.is_watching = False
        self._stand_in.abandon()
        self.gradients.abandon()
        self._scheduler.forget()

    def metrics(self) -> dict[str, int]:
        divergent_passes = self._divergence.divergent_passes
        counts = {"divergent_passes": divergent_passes, "skipped_batches": self.skipped_batches}
        # Ranks that always agree still serve what an earlier pass had put in the schedule, which is no news.
        if divergent_passes or self.skipped_batches:
            counts["stand_ins"] = self._scheduler.served
        return counts

    def summary(self) -> list[str]:
        lines = []
        if self._divergence.divergent_passes:
            lines.append(self._divergence.describe())
        if self.skipped_batches:
            lines.append(f"Batches for which a rank had no data or no loss: {self.skipped_batches}.")
        return lines
