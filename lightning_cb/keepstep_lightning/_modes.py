"""Tells the session of the hooks in which a user sets the modes for training."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from keepstep._patching import wrapped
from keepstep._session import Event, Session
from keepstep_lightning._host import is_users

_HOOKS = ("on_train_start", "on_train_epoch_start", "on_train_batch_start")


def watch_start_hooks(trainer: Any, session: Session, patches: ExitStack) -> None:
    def run(hook: Callable[..., object], *args: object, **kwargs: object) -> object:
        session.emit(Event.BEFORE_START_HOOK)
        try:
            return hook(*args, **kwargs)
        finally:
            session.emit(Event.AFTER_START_HOOK)

    for owner in (trainer.lightning_module, *trainer.callbacks):
        for name in _HOOKS:
            if is_users(getattr(owner, name)):
                patches.enter_context(wrapped(owner, name, run))
