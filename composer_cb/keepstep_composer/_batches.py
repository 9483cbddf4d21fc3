"""Has Composer's loops read their batches through an Epoch."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from datetime import timedelta

from composer import Event, State, Time, TimeUnit, Trainer
from composer.core import TrainerMode

from keepstep._patching import overridden, replaced, wrapped
from keepstep._session import NO_BATCH, Epoch, Progress, Restart, Session, Skip, Source


def _length(state: State) -> int | None:
    if state.dataloader_len is None:
        return None
    return int(state.dataloader_len)


def _source(state: State) -> Source:
    """Describes the loader that Composer is about to read, for training or for evaluation."""
    assert state.dataloader is not None
    return Source(
        [state.dataloader], limit=_length(state), keeps_ranks_together=True, label=state.dataloader_label
    )


def open_training_epoch(trainer: Trainer, session: Session) -> Epoch:
    """Takes the place of Composer's `iter` of the training loader. Collective."""
    state = trainer.state
    # Otherwise the user places the loader, or Composer has given the dataset its state.
    skips = trainer.spin_dataloaders and "train" not in state.dataset_resumption
    restart = Restart(
        int(state.timestamp.batch_in_epoch), is_placed_by_user=not skips, has_restored_random=True
    )
    # The source outlives the fit, and must not refer to the Trainer, which closes when it is collected.
    source = dataclasses.replace(
        _source(state), skip=Skip.BY_DROPPING, progress=Progress, restart=lambda _: restart
    )
    epoch = session.epoch(source)
    epoch.open()
    if epoch.start.is_within_saved_epoch:
        # Composer would load its own random state over the restored one.
        trainer._rng_state = None
    return epoch


class Batches:
    """Pads short ranks in one of Composer's loops, and keeps padding out of its counts of samples."""

    def __init__(self, trainer: Trainer, session: Session, patches: ExitStack, is_training: bool) -> None:
        self.is_padding = False  # Whether this rank lacks the current batch, and is shown an example.
        self.repeated_samples = 0  # So many samples of the current batch only even out the ranks.
        self._trainer = trainer
        self._session = session
        patches.enter_context(wrapped(trainer, "_accumulate_time_across_ranks", self._count))
        if session.needs.padding:
            patches.enter_context(overridden(trainer, "_iter_dataloader", self._until_all_are_done))
            if is_training:
                self._go_by_longest_rank(patches)

    def _go_by_longest_rank(self, patches: ExitStack) -> None:
        """Schedules and intervals that are given in epochs are worked out from the loader's length."""
        state = self._trainer.state
        own = _length(state)
        longest = self._session.epoch(_source(state)).longest(own)
        if longest is None or longest == own:
            return
        # The property `dataloader_len` would cut it down to this rank's length.
        length = Time(longest, TimeUnit.BATCH)

        def evaluate(loop: Callable[..., None], *args: object, **kwargs: object) -> None:
            """An evaluation puts the training loader back through that property."""
            loop(*args, **kwargs)
            vars(state)["_dataloader_len"] = length

        patches.enter_context(replaced(state, "_dataloader_len", length))
        patches.enter_context(wrapped(self._trainer, "_eval_loop", evaluate))

    def _until_all_are_done(self, mode: TrainerMode) -> Iterator[object]:
        """Composer's own stops every rank when the first runs out, and drops the others' samples."""
        engine = self._trainer.engine
        is_training = mode is TrainerMode.TRAIN
        if is_training:
            epoch = open_training_epoch(self._trainer, self._session)
        else:
            epoch = self._session.epoch(_source(self._trainer.state), is_training=False)
        while True:
            if is_training:
                engine.run_event(Event.BEFORE_DATALOADER)
            batch = next(epoch, None)
            self.is_padding = batch is NO_BATCH
            if batch is None:
                break
            yield epoch.shown(batch)
        if is_training:
            engine.run_marker_only_event(Event.AFTER_DATALOADER)

    def _count(
        self, count: Callable[..., object], num_samples: int, num_tokens: int, batch_time: timedelta
    ) -> object:
        samples = num_samples - self.repeated_samples
        self.repeated_samples = 0
        if self.is_padding:
            return count(0, 0, batch_time)
        return count(samples, num_tokens, batch_time)
