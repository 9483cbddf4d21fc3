"""Shows TrainMode the hooks in which a user sets the modes for training."""

from collections.abc import Callable
from typing import Any

from keepstep._patching import wrapped
from keepstep._session import TrainMode
from keepstep_lightning._host import is_users

_HOOKS = ("on_train_start", "on_train_epoch_start", "on_train_batch_start")


def watch_start_hooks(trainer: Any, guard: TrainMode) -> None:
    def run(hook: Callable[..., object], *args: object, **kwargs: object) -> object:
        with guard.setting_up_training():
            return hook(*args, **kwargs)

    for owner in (trainer.lightning_module, *trainer.callbacks):
        for name in _HOOKS:
            if is_users(getattr(owner, name)):
                guard.cleanup.enter_context(wrapped(owner, name, run))
