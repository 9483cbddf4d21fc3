"""The Trainer skips batches and restores the random state, but not in a way that gives the same batches.

It restores after it has fetched a step's batches, and its workers start from new seeds. It calls `iter`
itself, so the stages of an Epoch are called from the methods in which they are due.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from accelerate import skip_first_batches
from transformers import Trainer

from keepstep._patching import replaced, wrapped
from keepstep._session import Epoch, Progress, Restart, Start
from keepstep_transformers._data import TrainingData
from keepstep_transformers._skipping import instead_of_skipping, skips_as_stock
from keepstep_transformers._upstream import Epochs, EpochStart, sets_epoch_of_batch_sampler


def _open(loader: Iterable[object], epoch_number: int, skipped: int = 0) -> Iterator[object]:
    """Opens a loader as the Trainer does in an unbroken run."""
    _set_epoch(loader, epoch_number)
    if skipped > 0:
        # The sampler lies too deep in the new loader to hear of the epoch from that one.
        loader = skip_first_batches(loader, skipped)
        _set_epoch(loader, epoch_number)
    return iter(loader)


def _set_epoch(loader: object, epoch_number: int) -> None:
    owners = [loader]
    if sets_epoch_of_batch_sampler():
        owners.append(getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None))
    for owner in owners:
        set_epoch = getattr(owner, "set_epoch", None)
        if set_epoch is not None:
            set_epoch(epoch_number)


class _RestOfLoader:
    """Stands for the loader of a resumed epoch."""

    def __init__(self, epoch: Epoch) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[object]:
        return self._epoch.catch_up().joined()


class Resume:
    """Records the epochs of one call of `train`, and takes the place of the Trainer's skip."""

    def __init__(self, trainer: Trainer, epochs: Epochs, data: TrainingData, patches: ExitStack) -> None:
        self._trainer = trainer
        self._data = data
        self._skips_as_stock = skips_as_stock(trainer)
        self._step_at_last_fetch: int | None = None
        self._fetched_before_window = 0
        self._step_at_last_evaluation = 0
        epochs.surround(self._around_epoch)
        patches.enter_context(wrapped(trainer, "_evaluate", self._evaluate))
        patches.enter_context(wrapped(trainer, "get_batch_samples", self._next_window))

    def _evaluate(self, evaluate: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._step_at_last_evaluation = self._trainer.state.global_step
        return evaluate(*args, **kwargs)

    def _next_window(self, fetch: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._step_at_last_fetch = self._trainer.state.global_step
        self._fetched_before_window = self._data.epoch.fetched
        return fetch(*args, **kwargs)

    def _progress(self) -> Progress:
        trainer = self._trainer
        step = trainer.state.global_step
        evaluates_epoch = trainer.args.eval_strategy == "epoch" and trainer.state.epoch % 1 == 0
        is_due = trainer.control.should_evaluate or evaluates_epoch
        notes = {"evaluates": bool(is_due and self._step_at_last_evaluation != step)}
        if self._step_at_last_fetch == step:
            # A callback is saving before the step whose batches have been fetched.
            return Progress(self._fetched_before_window, notes=notes)
        return Progress(notes=notes)

    @contextmanager
    def _around_epoch(self, trainers_start: EpochStart) -> Iterator[None]:
        trainer = self._trainer
        number, loader, skipped = trainers_start
        restart = Restart(skipped or 0, ignores_place=trainer.args.ignore_data_skip)
        source = dataclasses.replace(
            self._data.source(loader),
            open=partial(_open, loader, number),
            open_after=partial(_open, loader, number),
            progress=self._progress,
            restart=lambda _: restart,
        )
        epoch = self._data.begin(source)
        self._step_at_last_fetch = None

        start = epoch.decide()
        if epoch.saved is not None and epoch.saved.notes["evaluates"]:
            epoch.tell("the Trainer leaves out the evaluation that was due, which draws random numbers")
        with ExitStack() as patches:
            if start is Start.AFTER_SAVED_EPOCH:
                patches.enter_context(wrapped(trainer, "_load_rng_state", self._load_between_epochs))
            elif start is Start.AT_SAVED_PLACE and self._skips_as_stock:
                patches.enter_context(instead_of_skipping(loader, partial(self._rest_of_loader, patches)))
            epoch.record()
            yield

    def _load_between_epochs(self, load_random: Callable[..., None], *args: object) -> None:
        """The Trainer opens the loader next, so the recording starts anew from the restored state."""
        load_random(*args)
        self._data.epoch.restore()
        self._data.epoch.record()

    def _rest_of_loader(self, patches: ExitStack) -> _RestOfLoader:
        # The Trainer would restore the random state after it has fetched the first step's batches.
        patches.enter_context(replaced(self._trainer, "_load_rng_state", lambda _: None))
        return _RestOfLoader(self._data.epoch)
