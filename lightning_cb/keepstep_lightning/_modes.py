"""Tells the session of the hooks in which a user sets the modes for training.

An `eval()` in one of them is meant to last, unlike one that a validation or a loader has left behind.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from keepstep._patching import wrapped
from keepstep._session import Event, Session
from keepstep_lightning._host import is_users
from keepstep_lightning._upstream import callbacks_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_START_HOOKS = ("on_train_start", "on_train_epoch_start", "on_train_batch_start")


def watch_start_hooks(trainer: "Trainer", session: Session, patches: ExitStack) -> None:
    def run(hook: Callable[..., object], *args: object, **kwargs: object) -> object:
        session.emit(Event.BEFORE_START_HOOK)
        try:
            return hook(*args, **kwargs)
        finally:
            session.emit(Event.AFTER_START_HOOK)

    for owner in (trainer.lightning_module, *callbacks_of(trainer)):
        for name in _START_HOOKS:
            if is_users(getattr(owner, name)):
                patches.enter_context(wrapped(owner, name, run))
