"""A trainer's collective methods, which stay replaced for as long as it has one of keepstep's callbacks."""

from collections.abc import Iterable
from typing import Any

from keepstep._config import Options
from keepstep._patching import replaced, wrapped
from keepstep._session import cut_cycles_early, expect_all_ranks
from keepstep_transformers._host import advice_for, gathers_to_save, world_size
from keepstep_transformers._job import Job

_METHODS = ("train", "evaluate", "predict", "save_model")


class _Final(Exception):
    """Carries its cause past `auto_find_batch_size`, which would start again on trained weights."""


def cut_cycles(model: Any, callbacks: Iterable[object]) -> None:
    """There is no model between the trials of a hyperparameter search."""
    if model is not None:
        cut_cycles_early(model, callbacks)


class EntryPoints:
    def __init__(self, trainer: Any) -> None:
        self.job: Job | None = None  # while one is running
        self._trainer, self._shadowed = trainer, {n: vars(trainer)[n] for n in _METHODS if n in vars(trainer)}
        # Not with `replaced`, which would keep the Trainer alive.
        vars(trainer).update({name: getattr(self, name) for name in _METHODS}, _keepstep=self)

    @staticmethod
    def of(trainer: Any) -> "EntryPoints | None":
        return getattr(trainer, "_keepstep", None)

    def _own(self, name: str) -> Any:
        return self._shadowed.get(name) or getattr(type(self._trainer), name).__get__(self._trainer)

    def _begins_job(self, name: str) -> bool:
        """False inside a job, and once the callbacks have been removed."""
        trainer, callbacks = self._trainer, self._trainer.callback_handler.callbacks
        if self.job:
            return False
        if not any(isinstance(callback, Options) for callback in callbacks):
            for own in (own for own in _METHODS if vars(trainer).get(own) == getattr(self, own)):
                del vars(trainer)[own]
                vars(trainer).update({own: self._shadowed[own]} if own in self._shadowed else {})
            vars(trainer).pop("_keepstep", None)
            return False
        cut_cycles(trainer.model, callbacks)
        if world_size(trainer) > 1 and (name != "save_model" or gathers_to_save(trainer)):
            expect_all_ranks(callbacks, f"trainer.{name}", advice_for(name))
        return True

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if not self._begins_job("train"):
            return self._own("train")(*args, **kwargs)
        try:
            with (
                wrapped(self._trainer, "call_model_init", self._build_model),
                wrapped(self._trainer, "_inner_training_loop", self._training_loop),
            ):
                return self._own("train")(*args, **kwargs)
        except _Final as final:
            error: Any = final.__cause__
        raise error

    def _build_model(self, build: Any, *args: Any, **kwargs: Any) -> Any:
        cut_cycles(model := build(*args, **kwargs), self._trainer.callback_handler.callbacks)
        return model

    def _training_loop(self, loop: Any, batch_size: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`auto_find_batch_size` may call it again, and each call is a job."""
        job = Job(self._trainer)
        is_recovering = job.session.needs.remedies
        try:
            with replaced(self, "job", job), job.training(kwargs.get("resume_from_checkpoint")):
                return loop(batch_size, *args, **kwargs)
        except Exception as error:
            may_restart = not (job.has_updated or job.session.ranks.were_aborted)
            if self._trainer.args.auto_find_batch_size and is_recovering and not may_restart:
                raise _Final from error
            raise

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_evaluation("evaluate", args, kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return self._run_evaluation("predict", args, kwargs)

    def _run_evaluation(self, name: str, args: Any, kwargs: Any) -> Any:
        if not self._begins_job(name):
            return self._own(name)(*args, **kwargs)
        with replaced(self, "job", job := Job(self._trainer)), job.evaluating():
            return self._own(name)(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        self._begins_job("save_model")
        if self.job and gathers_to_save(self._trainer):
            self.job.session.collective("calling trainer.save_model", advice_for("save_model"))
        return self._own("save_model")(*args, **kwargs)
