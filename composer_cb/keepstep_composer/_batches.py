"""Where Composer's batches come from, and how they are cut."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from composer import Event, Time, TimeUnit
from composer.core import TrainerMode
from composer.core.data_spec import default_split_batch

from keepstep._patching import overridden, replaced, wrapped
from keepstep._session import NO_BATCH, Padding, Session, Step

# The methods of a callback that a pass calls.
_IN_A_PASS = (
    *("run_event", "before_forward", "after_forward", "before_loss", "after_loss"),
    *("before_backward", "after_backward", "eval_before_forward", "eval_after_forward"),
)


class ComposerStep(Step):
    def __init__(self, batch: Any, trainer: Any, spec: Any, split: Any) -> None:
        super().__init__(batch)
        self.trainer, self.state, self._spec = trainer, trainer.state, spec
        self.split, self.count_samples = split, spec.get_num_samples_in_batch
        self.splits_rows = split is default_split_batch

    def load(self, batch: Any) -> None:
        self.state.batch = self._spec.microbatch_transforms(self.state.device.batch_to_device(batch))

    def reaches(self) -> list[object]:
        found = [getattr(callback, name) for callback in self.state.callbacks for name in _IN_A_PASS]
        return found + [algorithm.apply for algorithm in self.state.algorithms]

    def release(self) -> None:
        self.state.outputs = self.state.loss = None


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
