"""How a callback finds its trainer. No event is handed the trainer, and `add_callback` fires none."""

import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from types import FrameType

from torch import nn
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_callback import CallbackHandler

from keepstep._patching import wrapped
from keepstep._session import instances_of
from keepstep_transformers._entry_points import EntryPoints, cut_cycles

# For each callback that has no trainer yet, this holds the function that ends its patch of the Trainer class.
_waiting: weakref.WeakKeyDictionary[TrainerCallback, Callable[[], object]] = weakref.WeakKeyDictionary()


def await_trainer(callback: TrainerCallback) -> None:
    """Has a new Trainer repair a loss that holds its model, before it moves the model to the device.

    The Trainer does that before it looks at its callbacks, and a cycle makes `to` recurse for ever. The patch
    lasts until the callback has a trainer, or is collected.
    """
    patch = ExitStack()
    move_model = partial(_move_model, weakref.ref(callback))
    patch.enter_context(wrapped(Trainer, "_move_model_to_device", move_model))
    _waiting[callback] = weakref.finalize(callback, patch.close)


def _move_model(
    callback: weakref.ref[TrainerCallback],
    move: Callable[..., None],
    trainer: Trainer,
    model: nn.Module,
    *args: object,
    **kwargs: object,
) -> None:
    cut_cycles(model, [callback()])
    return move(trainer, model, *args, **kwargs)


def notice_adding(callback: TrainerCallback, caller: FrameType) -> None:
    """Attaches the callback if the frame that has made it or read its class is that of `add_callback`."""
    if caller.f_code is not CallbackHandler.add_callback.__code__:
        return
    handler = caller.f_locals["self"]
    # A handler with no model is still being built. Its trainer will fire `on_init_end`.
    if hasattr(handler, "model"):
        attach(callback, "callback_handler", handler)


def attach(callback: TrainerCallback, attribute: str, value: object) -> None:
    """Replaces the entry points of the trainer whose `attribute` is `value`, unless that has been done."""
    stop_waiting = _waiting.pop(callback, None)
    if stop_waiting is not None:
        stop_waiting()
    trainer = _trainer_with(attribute, value)
    if trainer is not None and EntryPoints.of(trainer) is None:
        EntryPoints(trainer).install()


def is_guarded(state: TrainerState) -> bool:
    """Tells whether the trainer with this state is running a job of keepstep's."""
    trainer = _trainer_with("state", state)
    if trainer is None:
        return False
    entry_points = EntryPoints.of(trainer)
    return entry_points is not None and entry_points.job is not None


def _trainer_with(attribute: str, value: object) -> Trainer | None:
    for candidate in _candidates():
        # `isinstance` would read `__class__`, which runs code in a proxy and in our own callbacks.
        if issubclass(type(candidate), Trainer) and vars(candidate).get(attribute) is value:
            return candidate
    return None


def _candidates() -> Iterator[object]:
    """Yields the objects that may be the trainer. Each stage is slower than the last, and needed less.

    The walks leave out this frame. Its locals would refer to it, a cycle that would keep the trainer alive.
    """
    # One of the trainer's own methods is running, whether it is being built, given a callback or trained.
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        yield frame.f_locals.get("self")
    # Whoever calls `trainer.callback_handler.add_callback` mostly has the trainer in a variable.
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        yield from list(frame.f_locals.values())
    yield from instances_of(Trainer)
