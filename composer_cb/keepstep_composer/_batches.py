"""Where Composer's batches come from, and how they are cut."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from composer import Event, Time, TimeUnit
from composer.core import TrainerMode

from keepstep._patching import overridden, replaced, wrapped
from keepstep._session import NO_BATCH, Padding, Session


class Batches:
    def __init__(self, trainer: Any, session: Session, patches: ExitStack, is_training: bool) -> None:
        self._trainer, self.is_idle, self.repeated_samples = trainer, False, 0
        patches.enter_context(wrapped(trainer, "_accumulate_time_across_ranks", self._count))
        if padding := session.padding:
            patches.enter_context(overridden(trainer, "_iter_dataloader", self._until_all_are_done, padding))
        # Schedules and intervals that are given in epochs are worked out from the loader's length.
        length = padding.longest(self._length()) if padding and is_training else None
        if length is not None and length != self._length():
            self._longest = Time(length, TimeUnit.BATCH)  # the property would cut it down to this rank's
            patches.enter_context(replaced(trainer.state, "_dataloader_len", self._longest))
            patches.enter_context(wrapped(trainer, "_eval_loop", self._evaluate))

    def _length(self) -> int | None:
        return None if (length := self._trainer.state.dataloader_len) is None else int(length)

    def _evaluate(self, loop: Any, *args: Any, **kwargs: Any) -> None:
        loop(*args, **kwargs)
        self._trainer.state._dataloader_len = self._longest

    def _until_all_are_done(self, padding: Padding, mode: TrainerMode) -> Iterator[Any]:
        """Composer's own stops every rank when the first runs out, and drops the others' samples."""
        state, engine = self._trainer.state, self._trainer.engine
        batches = padding.until_all_are_done(itertools.islice(state.dataloader, self._length()))
        while True:
            if mode is TrainerMode.TRAIN:
                engine.run_event(Event.BEFORE_DATALOADER)
            batch = next(batches, None)
            self.is_idle = batch is NO_BATCH
            if batch is None:
                break
            yield padding.shown(batch, state.dataloader_label)
        if mode is TrainerMode.TRAIN:
            engine.run_marker_only_event(Event.AFTER_DATALOADER)

    def _count(self, count: Any, num_samples: int, num_tokens: int, batch_time: Any) -> Any:
        samples, self.repeated_samples = num_samples - self.repeated_samples, 0
        return count(0, 0, batch_time) if self.is_idle else count(samples, num_tokens, batch_time)
