"""Checks that callbacks set the Trainer's `control` alike on all ranks.

The loop branches on its flags. A rank that alone logs, evaluates, saves or stops leaves the others waiting.
"""

from collections.abc import Callable
from contextlib import ExitStack

from transformers import DefaultFlowCallback, PrinterCallback, ProgressCallback, Trainer, TrainerControl

from keepstep._config import Options
from keepstep._patching import wrapped
from keepstep._session import Session

# What these flags ask for is collective, and fires events in which a callback may set more flags.
_ACTIONS = ("should_log", "should_evaluate", "should_save")
_FLAGS = ("should_training_stop", "should_epoch_stop", *_ACTIONS)
_ALIKE_ON_ALL_RANKS = (DefaultFlowCallback, PrinterCallback, ProgressCallback)


class ControlCheck:
    """It costs no exchange in a step unless some rank has a callback that might set a flag."""

    def __init__(self, trainer: Trainer, session: Session, patches: ExitStack) -> None:
        """Collective."""
        self._trainer = trainer
        self._ranks = session.ranks
        self._is_needed = session.ranks.any(bool(self._other_callbacks()))
        patches.enter_context(wrapped(trainer, "_maybe_log_save_evaluate", self._act_on_control))

    def compare(self, control: TrainerControl) -> None:
        """Raises on all ranks if they differ in a flag. Collective."""
        if self._is_needed:
            flags = {f"control.{name}": bool(getattr(control, name)) for name in _FLAGS}
            self._ranks.require_same(flags, self._advice)

    def _act_on_control(self, act: Callable[..., None], *args: object, **kwargs: object) -> None:
        control = self._trainer.control
        self.compare(control)
        fires_events = any(getattr(control, name) for name in _ACTIONS)
        act(*args, **kwargs)
        if fires_events:
            self.compare(self._trainer.control)

    def _other_callbacks(self) -> list[str]:
        """Returns the names of the callbacks that are not known to act alike on all ranks."""
        return [
            type(callback).__name__
            for callback in self._trainer.callback_handler.callbacks
            if not isinstance(callback, Options) and type(callback) not in _ALIKE_ON_ALL_RANKS
        ]

    def _advice(self) -> str:
        advice = "A callback must set `control` alike on every rank, not under `is_world_process_zero`."
        if names := self._other_callbacks():
            advice += f" Look in {', '.join(names)}."
        return advice
