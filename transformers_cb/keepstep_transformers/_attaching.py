"""How a callback finds its trainer. No event is handed the trainer, and `add_callback` fires none."""

import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import CallbackHandler

from keepstep._patching import wrapped
from keepstep._session import instances_of
from keepstep_transformers._entry_points import EntryPoints, cut_cycles

_waiting: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def await_trainer(callback: object) -> None:
    """A Trainer moves its model before it looks at its callbacks, and a cycle makes that recurse for ever.

    The patch lasts until the callback has a trainer, or is collected.
    """
    patch = ExitStack()
    patch.enter_context(wrapped(Trainer, "_move_model_to_device", partial(_move, weakref.ref(callback))))
    _waiting[callback] = weakref.finalize(callback, patch.close)


def _move(callback: Any, move: Any, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    cut_cycles(model, [callback()])
    return move(trainer, model, *args, **kwargs)


def notice_adding(callback: object, caller: FrameType) -> None:
    if caller.f_code is CallbackHandler.add_callback.__code__:
        handler = caller.f_locals["self"]
        if hasattr(handler, "model"):  # otherwise its trainer is being built, and will fire `on_init_end`
            attach(callback, "callback_handler", handler)


def attach(callback: object, attribute: str, value: object) -> None:
    """To the trainer that has this value."""
    _waiting.pop(callback, lambda: None)()
    if (trainer := _trainer_with(attribute, value)) and not EntryPoints.of(trainer):
        EntryPoints(trainer)


def is_guarded(state: object) -> bool:
    entry_points = EntryPoints.of(_trainer_with("state", state))
    return bool(entry_points and entry_points.job)


def _trainer_with(attribute: str, value: object) -> Any:
    trainers = (each for each in _objects() if issubclass(type(each), Trainer))
    return next((trainer for trainer in trainers if vars(trainer).get(attribute) is value), None)


def _objects() -> Iterator[object]:
    """The trainer is on the stack, unless the user has called its `callback_handler` directly."""
    yield from (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe()))
    yield from instances_of(Trainer)
