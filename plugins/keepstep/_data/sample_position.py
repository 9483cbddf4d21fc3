"""Resumes at the next sample after the batch size, the accumulation or the number of ranks has changed.

A trainer that finds its place from its step count would skip or repeat samples then. So a checkpoint keeps
the count of samples, and the steps that remain are counted anew from it.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from keepstep._data.sample_order import SampleOrder
from keepstep._errors import CheckpointError
from keepstep._report import say

_WAYS_OUT = (
    "Resume with the saved batch size, accumulation and number of ranks, or from the end of an epoch. To "
    "start the epoch again, set ignore_data_skip=True."
)


class Batching(NamedTuple):
    """How a run groups its samples."""

    per_rank: int  # The samples in one rank's batch.
    batch: int  # The samples in a batch of all ranks together.
    accumulation: int

    @property
    def per_step(self) -> int:
        return self.batch * self.accumulation

    def __str__(self) -> str:
        return f"{self.accumulation} x {self.batch} samples in a step and a batch size of {self.per_rank}"


class Schedule(NamedTuple):
    """How long a run lasts."""

    epochs: int
    steps_per_epoch: int
    max_steps: int


class SavedRun(NamedTuple):
    """What a checkpoint tells of the run that wrote it."""

    name: str
    step: int
    epoch: float  # The whole epochs and the fraction of the current one that were done.
    per_rank: int
    ranks: int
    position: object  # What `SamplePosition.state` had returned. It may be missing or damaged.


class ResumedRun(NamedTuple):
    """The run that goes on from a checkpoint."""

    find_order: Callable[[], SampleOrder | None]  # It gives None if the order may depend on the batching.
    length: int | None  # The loader's batches on this rank.
    count_samples: Callable[[], int]  # Counts those of an epoch, if the loader has a length.
    batching: Batching
    ranks: int
    splits_batches: bool  # Whether the ranks share one batch of the given size.
    drops_last: bool
    ignores_place: bool  # Whether the user has asked to start the epoch again.
    epochs: float | None  # It is None for a run whose length is given in steps.

    def batches_after(self, sample: int, batch: int) -> int:
        """How many batches of that size an epoch has from that sample on."""
        batches = (self.count_samples() - sample) / batch
        if self.drops_last:
            return math.floor(batches)
        return math.ceil(batches)


class _Place(NamedTuple):
    """Checkpoints store the fields by name, so they may not change."""

    step: int
    epoch: int
    samples: int  # The samples of that epoch that all ranks together have trained on.
    per_rank: int
    batch: int
    accumulation: int
    is_shifted: int  # It is 1 if the batch has ever changed, so that the step count does not tell the place.

    @property
    def batching(self) -> Batching:
        return Batching(self.per_rank, self.batch, self.accumulation)


class SamplePosition:
    """Counts a run's samples. All ranks come to the same numbers without communicating."""

    def __init__(self) -> None:
        self._start: _Place | None = None  # The place at which this run has entered the current epoch.
        self._shifted: _Place | None = None  # The place to resume at, if the trainer might go elsewhere.
        self._order: SampleOrder | None = None  # It is needed if that place is in the middle of an epoch.
        self._batches_left: int | None = None  # The batches of that epoch from there on, if it has a length.

    def state(self, step: int, epoch: float) -> dict[str, int] | None:
        """What a checkpoint keeps. None before the first epoch."""
        start = self._start
        if start is None:
            return None
        if epoch >= start.epoch + 1:
            return start._replace(step=step, epoch=start.epoch + 1, samples=0)._asdict()
        samples = start.samples + (step - start.step) * start.batching.per_step
        return start._replace(step=step, samples=samples)._asdict()

    def resume(self, saved: SavedRun, run: ResumedRun, schedule: Schedule) -> Schedule:
        """Finds the place, and returns the schedule by which the run ends with its last sample."""
        old = _read(saved)
        if old is None:
            old = _infer(saved, run)
        if old is None or (old.batching == run.batching and not old.is_shifted):
            return schedule

        place = _Place(saved.step, old.epoch, old.samples, *run.batching, is_shifted=1)
        if run.ignores_place:
            place = place._replace(samples=0)
        self._order = None
        if place.samples > 0:
            self._order = run.find_order()
            if self._order is None and old.batching != run.batching:
                raise CheckpointError(
                    f"{saved.name} was saved in the middle of an epoch, with {old.batching}. This run has "
                    f"{run.batching}. Its loader's order may depend on that, so samples could be skipped or "
                    f"repeated. {_WAYS_OUT}"
                )
        if run.length is not None:
            batches_left = run.length - place.samples // place.batch
            if self._order is not None:
                batches_left = run.batches_after(place.samples, place.batch)
            if batches_left <= 0:
                place = place._replace(epoch=place.epoch + 1, samples=0)
                batches_left = run.length
                self._order = None
            self._batches_left = batches_left
            schedule = _rescheduled(schedule, place, batches_left, run.epochs)
        self._shifted = place

        if old.batching.per_step != run.batching.per_step:
            say(
                f"ElasticResume: the global batch size changes from {old.batching.per_step} to "
                f"{run.batching.per_step}. The run goes on after {place.samples} samples of epoch "
                f"{place.epoch + 1}, and ends at step {schedule.max_steps}."
            )
        return schedule

    def first_batch(self) -> tuple[int, int] | None:
        """The epoch, and its batches that count as done, in whole windows. None if the trainer's hold."""
        place = self._shifted
        if place is None:
            return None
        return place.epoch, place.samples // place.batching.per_step * place.accumulation

    def last_batch(self) -> int | None:
        """The count of batches at which that epoch ends, with those that count as done. None if unknown."""
        first = self.first_batch()
        if first is None or self._batches_left is None:
            return None
        return first[1] + self._batches_left

    def begin_epoch(self, step: int, epoch: int, batching: Batching, skipped: int | None) -> None:
        """`skipped` is the count of batches that the trainer skips in a run's first epoch, and else None."""
        samples = 0
        if skipped is not None:
            samples = skipped * batching.batch
            if self._shifted is not None:
                samples = self._shifted.samples
        self._start = _Place(step, epoch, samples, *batching, is_shifted=int(self._shifted is not None))

    def skipping_samples(self) -> AbstractContextManager[None] | None:
        """Inside it the loader starts at the next sample. None if a skip of batches comes to that place."""
        if self._order is None or self._start is None or self._start.samples == 0:
            return None
        return self._order.starting_at(self._start.samples)


def _rescheduled(schedule: Schedule, place: _Place, batches_left: int, epochs: float | None) -> Schedule:
    """The run keeps its step count, so either its epochs or its last step must change."""
    epoch_ends_at = place.step + math.ceil(batches_left / place.accumulation)
    if epochs is None:
        later_epochs = max(0, math.ceil((schedule.max_steps - epoch_ends_at) / schedule.steps_per_epoch))
        return schedule._replace(epochs=place.epoch + 1 + later_epochs)
    later_steps = math.ceil((epochs - place.epoch - 1) * schedule.steps_per_epoch)
    return schedule._replace(max_steps=epoch_ends_at + later_steps)


def _read(saved: SavedRun) -> _Place | None:
    """The stored place. None unless it is whole, and belongs to this save."""
    stored = saved.position
    if not isinstance(stored, dict) or stored.keys() != set(_Place._fields):
        return None
    if not all(type(number) is int and number >= 0 for number in stored.values()):
        return None
    place = _Place(**stored)
    if place.batching.per_step == 0 or place.step != saved.step or place.epoch != int(saved.epoch):
        return None
    return place


def _infer(saved: SavedRun, run: ResumedRun) -> _Place | None:
    """The place of a checkpoint that was written without keepstep. None if it shows no change."""
    has_same_batch = saved.ranks == run.ranks and saved.per_rank == run.batching.per_rank
    if run.length is None:
        if has_same_batch or run.ignores_place:
            return None
        raise CheckpointError(
            f"{saved.name} was saved on {saved.ranks} ranks with a batch size of {saved.per_rank}, "
            f"and does not tell how far it had come in a stream. {_WAYS_OUT}"
        )

    # The accumulation is not stored. It is the same if it leads from the saved step to the saved epoch.
    accumulation = run.batching.accumulation
    epoch, steps = divmod(saved.step, math.ceil(run.length / accumulation))
    if has_same_batch and math.isclose(epoch + steps * accumulation / run.length, saved.epoch):
        return None

    batch = saved.per_rank
    if not run.splits_batches:
        batch *= saved.ranks
    old_length = run.length
    if not has_same_batch:
        old_length = run.batches_after(0, batch)
    epoch, batches = divmod(round(saved.epoch * old_length), old_length)
    old_accumulation = max(1, round(saved.epoch * old_length / max(1, saved.step)))
    return _Place(saved.step, epoch, batches * batch, saved.per_rank, batch, old_accumulation, is_shifted=1)
