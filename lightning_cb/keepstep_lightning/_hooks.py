"""Lightning's hooks, sent on to the guards. Imports neither distribution."""

from typing import TYPE_CHECKING, Any

from keepstep._settings import Settings

if TYPE_CHECKING:
    from keepstep_lightning._session import Session


class Hooks(Settings):
    """The first keepstep callback of a trainer runs the guards of all, so their order does not matter."""

    _session: "Session | None" = None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_session"}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()
        if self is next((callback for callback in trainer.callbacks if isinstance(callback, Hooks)), None):
            from keepstep_lightning._session import Session

            self._session = Session(trainer, pl_module)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.suite.model_ready()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._session:
            self._session.suite.after_backward()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def _close(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
