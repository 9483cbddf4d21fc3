"""Lightning's hooks, sent on to the guards. Imports neither distribution."""

import inspect
from typing import TYPE_CHECKING, Any

from keepstep import break_cycles
from keepstep._report import warn
from keepstep._settings import Settings, winning_requests

if TYPE_CHECKING:
    from keepstep_lightning._session import Session


class Hooks(Settings):
    """The first keepstep callback of a trainer runs the guards of all, so their order does not matter."""

    _session: "Session | None" = None

    def __getstate__(self) -> dict[str, Any]:
        self._before_pickling()
        # Lightning lends each callback the module's log methods, which would drag the model along.
        return {key: value for key, value in vars(self).items() if key not in ("_session", "log", "log_dict")}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Being lent `log` is the only notice of the model before other callbacks walk it in `setup`.
        module = getattr(value, "__self__", None) if name == "log" else None
        if module is not None and "LossCycleGuard" in winning_requests(module.trainer.callbacks):
            from keepstep._guards.loss_cycle_guard import cut_and_tell

            cut_and_tell(module, set())

    def _before_pickling(self) -> None:
        """The process that spawns the ranks runs no hook, yet it loads their weights at the end."""
        frame = inspect.currentframe()
        while frame and not frame.f_globals.get("__name__", "").endswith("launchers.multiprocessing"):
            frame = frame.f_back
        trainer = frame.f_locals.get("trainer") if frame and frame.f_code.co_name == "launch" else None
        if trainer and "LossCycleGuard" in winning_requests(trainer.callbacks):
            break_cycles(trainer.lightning_module)

    def _is_first(self, trainer: Any) -> bool:
        return self is next((callback for callback in trainer.callbacks if isinstance(callback, Hooks)), None)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()
        if self._is_first(trainer):
            from keepstep_lightning._session import Session

            self._session = Session(trainer, pl_module)

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Only Fabric calls it."""
        warn(
            f"{type(self).__name__} does nothing under Fabric, which has no loop for it to guard. "
            "Guard your own loop with `keepstep.loop.Guarded`, or use a Trainer."
        )

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.suite.model_ready()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.suite.after_backward()

    def on_train_batch_end(self, *_: Any) -> None:
        if self._session:
            self._session.batch_ended()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._session and self._session.resuming:
            self._session.resuming.training_started()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.training_ended()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.evaluation_started()

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self.on_validation_start(trainer, pl_module)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Not `state_dict`: Lightning refuses two callbacks of one class that have one.
        if self._is_first(trainer):
            from keepstep_lightning._session import save

            save(self._session, trainer, pl_module, checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._session:
            self._session.load(checkpoint)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        session, self._session = self._session, None
        if session:
            session.fail(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def _close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
