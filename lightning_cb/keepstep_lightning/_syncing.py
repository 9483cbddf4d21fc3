"""Sees each logged value before the ranks reduce it."""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from keepstep._adapter import Guard, Session
from keepstep._patching import wrapped
from keepstep_lightning._data import evaluation_loops


def watch(trainer: Any, session: Session, patches: ExitStack) -> None:
    loops, stock = [trainer.fit_loop.epoch_loop, *evaluation_loops(trainer)], trainer.strategy.reduce
    patches.enter_context(wrapped(trainer.strategy, "reduce", partial(_reduce, session)))
    _repoint(loops, stock, trainer.strategy.reduce)
    patches.callback(_repoint, loops, trainer.strategy.reduce, stock)
    for loop in loops:
        patches.enter_context(wrapped(loop._results, "_get_cache", partial(_check_metric, session)))


def _repoint(loops: list[Any], old: Any, new: Any) -> None:
    """A logged key outlives its run, and Lightning refuses to log it again with another function."""
    for sync in (logged.meta.sync for loop in loops for logged in loop._results.values()):
        if sync.fn == old:
            sync.fn = new
            sync._generate_sync_fn()


def _check_metric(session: Session, value_of: Any, logged: Any, on_step: bool) -> Any:
    """A torchmetrics Metric syncs inside its own `compute`."""
    is_due = not (logged.is_tensor or on_step) and logged.meta.on_epoch and logged._computed is None
    if is_due and logged.value._to_sync and logged.value._computed is None and not logged.value.process_group:
        session.notify(Guard.before_syncing, logged.meta.name)
    return value_of(logged, on_step)


def _reduce(session: Session, reduce: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Lightning reduces logged values in turn, whatever their keys."""
    logged = getattr(sys._getframe(1).f_locals.get("self"), "meta", None)
    if logged is not None and kwargs.get("group") is None:
        session.notify(Guard.before_syncing, logged.name)
    if logged is not None and session.padding and not value.is_floating_point():
        value = value.float()  # the mean of uneven ranks' sample counts would be rounded down
    return reduce(value, *args, **kwargs)
