"""The loop branches on `control`. A callback that sets it on one rank sends that rank down another path."""

from contextlib import ExitStack
from typing import Any

from transformers import DefaultFlowCallback, PrinterCallback, ProgressCallback, TrainerCallback

from keepstep._config import Options
from keepstep._patching import wrapped
from keepstep._session import Session

_ACTIONS = ("should_log", "should_evaluate", "should_save")  # each is collective, and fires events
_FLAGS = ("should_training_stop", "should_epoch_stop", *_ACTIONS)
_ALIKE_ON_ALL_RANKS = (DefaultFlowCallback, PrinterCallback, ProgressCallback)


class Control:
    def __init__(self, trainer: Any, session: Session, patches: ExitStack) -> None:
        self._trainer = trainer
        self._ranks = session.ranks
        self._is_needed = session.ranks.any(bool(self._suspects()))
        patches.enter_context(wrapped(trainer, "_maybe_log_save_evaluate", self._act_on_control))

    def _suspects(self) -> list[str]:
        callbacks: list[TrainerCallback] = self._trainer.callback_handler.callbacks
        others = [type(each) for each in callbacks if not isinstance(each, Options)]
        return [kind.__name__ for kind in others if kind not in _ALIKE_ON_ALL_RANKS]

    def _advice(self) -> str:
        suspects = f" Look in {', '.join(names)}." if (names := self._suspects()) else ""
        return (
            f"A callback must set `control` alike on every rank, not under `is_world_process_zero`.{suspects}"
        )

    def compare(self, control: Any) -> None:
        """Collective."""
        if self._is_needed:
            self._ranks.require_same(
                {f"control.{n}": bool(getattr(control, n)) for n in _FLAGS}, self._advice
            )

    def _act_on_control(self, act: Any, *args: Any, **kwargs: Any) -> None:
        self.compare(control := self._trainer.control)
        fires_events = any(getattr(control, name) for name in _ACTIONS)
        act(*args, **kwargs)
        if fires_events:
            self.compare(self._trainer.control)
