"""A trainer's collective methods, which stay replaced for as long as it has one of keepstep's callbacks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import Trainer

from keepstep._config import Options
from keepstep._patching import wrapped
from keepstep._session import cut_cycles_early, expect_all_ranks
from keepstep_transformers._host import advice_for, gathers_to_save, world_size
from keepstep_transformers._job import Job

_METHODS = ("train", "evaluate", "predict", "save_model")
# A trainer has its EntryPoints under this name.
_ATTRIBUTE = "_keepstep"


class _Final(Exception):
    """Carries an error past `auto_find_batch_size`, which would catch it and start the training again."""

    def __init__(self, error: Exception) -> None:
        super().__init__()
        self.error = error


def cut_cycles(model: nn.Module | None, callbacks: Iterable[object]) -> None:
    """Repairs a loss that holds the model. There is no model between the trials of a search."""
    if model is not None:
        cut_cycles_early(model, callbacks)


class EntryPoints:
    """Stands in for the trainer's methods of the same names, and runs each outermost call as a Job."""

    def __init__(self, trainer: Trainer) -> None:
        # It is None unless a job is running.
        self.job: Job | None = None
        self._trainer = trainer
        # These are the methods that someone else has already set on the instance.
        self._shadowed: dict[str, Callable[..., object]] = {
            name: vars(trainer)[name] for name in _METHODS if name in vars(trainer)
        }

    @staticmethod
    def of(trainer: Trainer) -> "EntryPoints | None":
        found: EntryPoints | None = vars(trainer).get(_ATTRIBUTE)
        return found

    def install(self) -> None:
        # `replaced` would keep the trainer alive from a global table, and these patches have no end in sight.
        attributes = vars(self._trainer)
        for name in _METHODS:
            attributes[name] = getattr(self, name)
        attributes[_ATTRIBUTE] = self

    def _uninstall(self) -> None:
        attributes = vars(self._trainer)
        for name in _METHODS:
            if attributes.get(name) != getattr(self, name):
                # Someone has put their own method over ours, and it stays.
                continue
            if name in self._shadowed:
                attributes[name] = self._shadowed[name]
            else:
                del attributes[name]
        attributes.pop(_ATTRIBUTE, None)

    def train(self, *args: object, **kwargs: object) -> object:
        if not self._enter("train"):
            return self._original("train")(*args, **kwargs)
        try:
            with (
                wrapped(self._trainer, "call_model_init", self._build_model),
                wrapped(self._trainer, "_inner_training_loop", self._training_loop),
            ):
                return self._original("train")(*args, **kwargs)
        except _Final as final:
            error = final.error
        # Inside the handler, `_Final` would become the error's context and show in the traceback.
        raise error

    def evaluate(self, *args: object, **kwargs: object) -> object:
        return self._run_evaluation("evaluate", args, kwargs)

    def predict(self, *args: object, **kwargs: object) -> object:
        return self._run_evaluation("predict", args, kwargs)

    def save_model(self, *args: object, **kwargs: object) -> object:
        """A save needs no job of its own, only all ranks to take part."""
        self._enter("save_model")
        if self.job is not None and gathers_to_save(self._trainer):
            self.job.session.collective("calling trainer.save_model", advice_for("save_model"))
        return self._original("save_model")(*args, **kwargs)

    def _original(self, name: str) -> Callable[..., object]:
        """Returns the method that the trainer would have without keepstep."""
        if name in self._shadowed:
            return self._shadowed[name]
        method: Callable[..., object] = getattr(type(self._trainer), name).__get__(self._trainer)
        return method

    def _enter(self, name: str) -> bool:
        """Readies an outermost call, and waits until all ranks make it. Collective.

        Returns False, and does neither, inside a job and once the callbacks have been removed.
        """
        if self.job is not None:
            return False
        trainer = self._trainer
        callbacks = trainer.callback_handler.callbacks
        if not any(isinstance(callback, Options) for callback in callbacks):
            # `remove_callback` fires no event, so this is the first chance to notice it.
            self._uninstall()
            return False
        cut_cycles(trainer.model, callbacks)
        if world_size(trainer) > 1 and (name != "save_model" or gathers_to_save(trainer)):
            expect_all_ranks(callbacks, f"trainer.{name}", advice_for(name))
        return True

    @contextmanager
    def _running(self, job: Job) -> Iterator[None]:
        outer = self.job
        self.job = job
        try:
            yield
        finally:
            self.job = outer

    def _run_evaluation(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if not self._enter(name):
            return self._original(name)(*args, **kwargs)
        job = Job(self._trainer)
        with self._running(job), job.evaluating():
            return self._original(name)(*args, **kwargs)

    def _build_model(self, build: Callable[..., nn.Module], *args: object, **kwargs: object) -> nn.Module:
        """With `model_init`, `train` builds a new model and at once moves it, which a cycle would break."""
        model = build(*args, **kwargs)
        cut_cycles(model, self._trainer.callback_handler.callbacks)
        return model

    def _training_loop(
        self, loop: Callable[..., object], batch_size: int | None = None, *args: object, **kwargs: Any
    ) -> object:
        """`auto_find_batch_size` calls this again after an out-of-memory error, and each call is a job."""
        job = Job(self._trainer)
        # A closed session needs nothing, so this is read first.
        has_remedies = job.session.needs.remedies
        try:
            with self._running(job), job.training(kwargs.get("resume_from_checkpoint")):
                return loop(batch_size, *args, **kwargs)
        except Exception as error:
            if self._trainer.args.auto_find_batch_size and has_remedies and not job.can_start_again:
                raise _Final(error) from error
            raise
