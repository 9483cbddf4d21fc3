"""The base of keepstep's callbacks, which hands Lightning's hooks to the job.

Discovery imports this module in every `Trainer()`. So it imports neither distribution of Lightning, and each
import that leads to the guards waits inside the function that first needs it.
"""

import inspect
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from keepstep import break_cycles
from keepstep._config import Options, Request, is_switched_off, winning_requests
from keepstep_lightning._upstream import callbacks_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

    from keepstep_lightning._job import Job

# Lightning gives each callback the module's `log` and `log_dict`, which would take the model into a pickle.
_NOT_PICKLED = ("_job", "log", "log_dict")


class Hooks(Options):
    """A trainer's first keepstep callback runs the guards of all, so their order does not matter."""

    # Only that first callback has a job, from `setup` until `teardown` or `on_exception`.
    _job: "Job | None" = None

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        # An earlier job is still open if another callback's error has kept Lightning from our last hook.
        self._close_job()
        if not self._is_first(trainer):
            return
        from keepstep_lightning._job import Job

        _drop_stale_discoveries(trainer)
        self._job = Job(trainer)

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._close_job()

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        if job := self._take_job():
            job.fail(exception)

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._job:
            self._job.on_fit_start()

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._job:
            self._job.on_train_start()

    def on_after_backward(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._job:
            self._job.on_after_backward()

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: object, batch: object, batch_idx: int
    ) -> None:
        if self._job:
            self._job.on_train_batch_end()

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._job:
            self._job.on_train_end()

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._job:
            self._job.on_evaluation_start()

    def on_test_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._job:
            self._job.on_evaluation_start()

    def on_predict_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._job:
            self._job.on_predict_start()

    def on_save_checkpoint(
        self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        """It serves in place of `state_dict`, since Lightning refuses two stateful callbacks of one class."""
        if not self._is_first(trainer):
            return
        from keepstep_lightning import _checkpoints, _shards

        if self._job:
            self._job.on_save_checkpoint(checkpoint)
        else:
            _checkpoints.save_between_jobs(trainer, checkpoint)
        _shards.stamp_next_save(trainer)

    def on_load_checkpoint(
        self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]
    ) -> None:
        if self._job:
            self._job.on_load_checkpoint(checkpoint)

    def on_after_setup(self, fabric: object, module: object) -> None:
        """Only Fabric calls this hook."""
        warnings.warn(
            f"keepstep: {type(self).__name__} does nothing under Fabric, which has no loop for it to guard. "
            "Guard your own loop with `keepstep.loop.Guarded`, or use a Trainer.",
            stacklevel=1,
        )

    def __setattr__(self, name: str, value: object) -> None:
        """Cuts the cycle of a loss that holds its own model, when Lightning sets `log` to the module's.

        That is a callback's only sight of the model before `setup`, in which other callbacks walk the model
        and would recurse for ever.
        """
        super().__setattr__(name, value)
        if name != "log":
            return
        module = getattr(value, "__self__", None)
        if module is not None and winning_requests(module.trainer.callbacks):
            from keepstep._session import cut_cycles_early

            cut_cycles_early(module, module.trainer.callbacks)

    def __getstate__(self) -> dict[str, object]:
        self._before_pickling()
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}

    def _before_pickling(self) -> None:
        """Cuts the model's cycles in a process that spawns the ranks.

        That process runs no hook, yet it walks its own model at the end, to load the ranks' weights.
        """
        trainer = _trainer_being_spawned()
        if trainer is None:
            return
        from keepstep._session import cuts_cycles

        if cuts_cycles(callbacks_of(trainer)):
            break_cycles(trainer.lightning_module)

    def _is_first(self, trainer: "Trainer") -> bool:
        for callback in callbacks_of(trainer):
            if isinstance(callback, Hooks):
                return callback is self
        return False

    def _take_job(self) -> "Job | None":
        """The callback forgets its job before that is closed, because closing may raise."""
        job: Job | None = vars(self).pop("_job", None)
        return job

    def _close_job(self) -> None:
        if job := self._take_job():
            job.close()


class DiscoveredHooks(Hooks):
    """The callback that Lightning adds by itself. It asks for what the KEEPSTEP variable said at the time."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests

    @property
    def requests(self) -> Sequence[Request]:
        return self._requests

    def ask_for(self, requests: Sequence[Request]) -> None:
        self._requests = requests


def _drop_stale_discoveries(trainer: "Trainer") -> None:
    """Lightning extends the user's list in place, so a reused list brings earlier discoveries along."""
    callbacks: Sequence[object] = callbacks_of(trainer)
    discovered = [callback for callback in callbacks if isinstance(callback, DiscoveredHooks)]
    if not discovered:
        return
    requests = discovered[-1].requests
    if is_switched_off():
        requests = ()
    for callback in discovered:
        callback.ask_for(requests)
    # Lightning may be calling `setup` on the first of them, so that one stays, with the newest requests.
    kept = [callback for callback in callbacks if callback not in discovered[1:]]
    trainer.callbacks = kept  # type: ignore[attr-defined]


def _trainer_being_spawned() -> "Trainer | None":
    """Returns the trainer that Lightning's multiprocessing launcher is pickling on this thread, if any."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").endswith("launchers.multiprocessing"):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "launch":
        return None
    trainer: Trainer | None = frame.f_locals.get("trainer")
    return trainer
