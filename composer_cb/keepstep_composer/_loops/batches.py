"""Where Composer's batches come from, and how they are cut."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from composer import Event, Time, TimeUnit
from composer.core import TrainerMode

from keepstep._guards.lockstep.idling import Example
from keepstep._patching import overridden, replaced, wrapped
from keepstep._step.sizing import Size, Splitter
from keepstep._step.tasks import IDLE, Pass, Task
from keepstep._suite import Stage


class Batches:
    def __init__(self, trainer: Any, stage: Stage, pads: bool) -> None:
        self.is_idle = False
        self.repeated_samples = 0
        self._trainer, self._stage = trainer, stage
        self._examples: dict[str, Example] = {}
        stage.cleanup.enter_context(wrapped(trainer, "_accumulate_time_across_ranks", self._count))
        if pads and stage.coordinator.size > 1:
            stage.cleanup.enter_context(overridden(trainer, "_iter_dataloader", self._until_all_are_done))
            if stage.training:
                self._even_out_length()

    def _even_out_length(self) -> None:
        """Schedules and intervals that are given in epochs are worked out from it."""
        state = self._trainer.state
        own = state.dataloader_len
        lengths = [n for (n,) in self._stage.coordinator.exchange([-1 if own is None else int(own)])]
        if min(lengths) >= 0 and len(set(lengths)) > 1:
            longest = Time(max(lengths), TimeUnit.BATCH)

            def evaluate(loop: Callable[..., None], *args: Any, **kwargs: Any) -> None:
                loop(*args, **kwargs)
                state._dataloader_len = longest

            # Past the property, which would cut it down to this rank's own.
            self._stage.cleanup.enter_context(replaced(state, "_dataloader_len", longest))
            self._stage.cleanup.enter_context(wrapped(self._trainer, "_eval_loop", evaluate))

    def _until_all_are_done(self, mode: TrainerMode) -> Iterator[Any]:
        """Composer's own stops every rank when the first runs out, and drops the others' samples."""
        state, engine, coordinator = self._trainer.state, self._trainer.engine, self._stage.coordinator
        own = itertools.islice(
            state.dataloader, None if state.dataloader_len is None else int(state.dataloader_len)
        )
        example = self._examples.setdefault(state.dataloader_label, Example(coordinator))
        while True:
            if mode is TrainerMode.TRAIN:
                engine.run_event(Event.BEFORE_DATALOADER)
            batch = next(own, IDLE)
            self.is_idle = batch is IDLE or batch is None
            if not any(map(any, coordinator.exchange([batch is not IDLE]))):
                break
            yield example.instead_of(None if self.is_idle else batch)
        self.is_idle = False
        if mode is TrainerMode.TRAIN:
            engine.run_marker_only_event(Event.AFTER_DATALOADER)

    def _count(self, count: Callable[..., Any], num_samples: int, num_tokens: int, batch_time: Any) -> Any:
        repeated, self.repeated_samples = self.repeated_samples, 0
        return (
            count(0, 0, batch_time) if self.is_idle else count(num_samples - repeated, num_tokens, batch_time)
        )

    def size(self, loop: str, value: int, is_auto: bool) -> Size:
        """Composer's state holds the size. 'auto' lets it shrink, also without AutoMicrobatch."""
        size = self._stage.sizes[loop]
        size.value, size.limit, size.can_shrink = (
            value,
            max(value, size.limit or 0),
            size.can_shrink or is_auto,
        )
        return size

    def task(
        self,
        batch: Any,
        run: Callable[[Pass], Any],
        spec: Any,
        split: Callable[..., Sequence[Any]],
        size: Size,
    ) -> Task:
        own = self._stage.splitter
        splitter = Splitter(
            own.split or split, own.weight, None if own.split else spec.get_num_samples_in_batch
        )
        task = Task(IDLE if self.is_idle else batch, run, lambda outcomes, _: outcomes, size, splitter)
        task.release = self._release
        return task

    def _release(self) -> None:
        """The state would keep an abandoned pass's activations alive."""
        self._trainer.state.outputs = self._trainer.state.loss = None
