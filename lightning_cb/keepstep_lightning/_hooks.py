"""Lightning's hooks, sent on to the job. Imports neither distribution, nor any guard before it is needed."""

import importlib
import inspect
import warnings
from typing import Any

from keepstep import break_cycles
from keepstep._config import Options, winning_requests


def _sent_to_job(event: str) -> Any:
    return lambda self, *_, **__: self._job.on_event(event) if self._job else None


class Hooks(Options):
    """The first keepstep callback of a trainer runs the guards of all, so their order does not matter."""

    _job: Any = None
    on_fit_start, on_train_start = _sent_to_job("fit_start"), _sent_to_job("train_start")
    on_after_backward, on_train_batch_end = _sent_to_job("after_backward"), _sent_to_job("batch_end")
    on_train_end = _sent_to_job("train_end")
    on_validation_start = on_test_start = _sent_to_job("evaluation_start")
    on_predict_start = _sent_to_job("prediction_start")

    def __getstate__(self) -> dict[str, Any]:
        self._before_pickling()
        # Lightning lends each callback the module's log methods, which would drag the model along.
        return {key: value for key, value in vars(self).items() if key not in ("_job", "log", "log_dict")}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Being lent `log` is the only notice of the model before other callbacks walk it in `setup`.
        module = getattr(value, "__self__", None) if name == "log" else None
        if module is not None and winning_requests(module.trainer.callbacks):
            importlib.import_module("keepstep._session").cut_cycles_early(module, module.trainer.callbacks)

    def _before_pickling(self) -> None:
        """The process that spawns the ranks runs no hook, yet it loads their weights at the end."""
        frame = inspect.currentframe()
        while frame and not frame.f_globals.get("__name__", "").endswith("launchers.multiprocessing"):
            frame = frame.f_back
        trainer = frame.f_locals.get("trainer") if frame and frame.f_code.co_name == "launch" else None
        if trainer and importlib.import_module("keepstep._session").cuts_cycles(trainer.callbacks):
            break_cycles(trainer.lightning_module)

    def _is_first(self, trainer: Any) -> bool:
        return self is next((callback for callback in trainer.callbacks if isinstance(callback, Hooks)), None)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        Hooks.teardown(self, trainer, pl_module, stage)
        if self._is_first(trainer):
            self._job = importlib.import_module("keepstep_lightning._job").Job(trainer)

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Only Fabric calls it."""
        problem = f"{type(self).__name__} does nothing under Fabric, which has no loop for it to guard"
        advice = "Guard your own loop with `keepstep.loop.Guarded`, or use a Trainer."
        warnings.warn(f"keepstep: {problem}. {advice}", stacklevel=1)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Not `state_dict`: Lightning refuses two callbacks of one class that have one.
        if self._is_first(trainer):
            importlib.import_module("keepstep_lightning._checkpoints").save(trainer, self._job, checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._job:
            importlib.import_module("keepstep_lightning._checkpoints").load(self._job.session, checkpoint)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if job := vars(self).pop("_job", None):
            job.fail(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if job := vars(self).pop("_job", None):
            job.close()
