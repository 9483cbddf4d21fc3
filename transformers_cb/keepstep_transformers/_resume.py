"""The Trainer skips batches and restores the random state, but not in a way that gives the same batches.

It restores after it has fetched a step's batches, and its workers start from new seeds.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from accelerate import skip_first_batches

from keepstep._patching import replaced, wrapped
from keepstep._session import Bookmark, ExactResume, Fetching
from keepstep_transformers._skipping import instead_of_skipping, skips_as_stock


class _Rest:
    """In place of the loader of a resumed epoch."""

    def __init__(self, guard: ExactResume, saved: Bookmark, loader: Iterable[Any]) -> None:
        self._guard = guard
        self._saved = saved
        self._loader = loader
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        return self._guard.reopen_and_skip(self._saved, partial(self._open, self._loader), self._skip)

    def _skip(self, count: int) -> Iterator[Any]:
        return self._open(skip_first_batches(self._loader, count))

    def _open(self, loader: Iterable[Any]) -> Iterator[Any]:
        """As the Trainer does."""
        batcher = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for owner in (loader, batcher):
            if set_epoch := getattr(owner, "set_epoch", None):
                set_epoch(self._epoch)
        return iter(loader)


class Resume:
    def __init__(self, trainer: Any, guard: ExactResume, patches: ExitStack) -> None:
        self.guard, self._trainer = guard, trainer
        self._window = -1, 0  # the step count when it was fetched, and the epoch's batches before it
        self._evaluated_at = 0
        self._skips_as_stock = skips_as_stock(trainer)
        patches.enter_context(wrapped(trainer, "_evaluate", self._evaluate))
        patches.enter_context(wrapped(trainer, "_run_epoch", self._run_epoch))
        patches.enter_context(wrapped(trainer, "get_batch_samples", self._next_window))

    def mark(self) -> None:
        """A callback may save before the step whose batches have been fetched. Collective."""
        trainer, state, (step, before) = self._trainer, self._trainer.state, self._window
        ends_epoch = trainer.args.eval_strategy == "epoch" and state.epoch % 1 == 0
        evaluates = (
            trainer.control.should_evaluate or ends_epoch
        ) and self._evaluated_at != state.global_step
        self.guard.mark(before if step == state.global_step else None, evaluates=bool(evaluates))

    def _evaluate(self, evaluate: Any, *args: Any, **kwargs: Any) -> Any:
        self._evaluated_at = self._trainer.state.global_step
        return evaluate(*args, **kwargs)

    def _run_epoch(self, run: Any, **kwargs: Any) -> None:
        trainer, guard, loader = self._trainer, self.guard, kwargs["train_dataloader"]
        saved, skipped = guard.take_saved([loader]), kwargs["steps_trained_in_current_epoch"]
        if saved and saved.notes["evaluates"]:
            guard.tell("the Trainer leaves out the evaluation that was due, which draws random numbers")
        fetching = Fetching(span=trainer.args.gradient_accumulation_steps, skips_on_resume=True)
        begin = partial(guard.open, [loader], fetching)

        def between_epochs(load_random: Any, *args: Any) -> None:
            assert saved is not None
            load_random(*args)
            guard.restore_random(saved.random)
            if not trainer.args.ignore_data_skip:
                guard.restore_between_epochs(saved, [loader])
            begin()

        def rest() -> _Rest:
            assert saved is not None
            patches.enter_context(replaced(trainer, "_load_rng_state", lambda _: None))
            return _Rest(guard, saved, loader)

        self._window = -1, 0
        with ExitStack() as patches:
            if saved and not skipped:
                patches.enter_context(wrapped(trainer, "_load_rng_state", between_epochs))
            elif saved and saved.done != skipped and not saved.is_exhausted:
                guard.tell("the Trainer's step count does not tell the place at which it was saved")
            elif saved and self._skips_as_stock:
                patches.enter_context(instead_of_skipping(loader, rest))
            begin()
            run(**kwargs)

    def _next_window(self, fetch: Any, batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if reading := self.guard.reading:
            self._window, batches = (
                (self._trainer.state.global_step, reading.count),
                reading.following(batches),
            )
        return fetch(batches, *args, **kwargs)
