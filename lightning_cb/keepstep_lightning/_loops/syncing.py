"""Sees each logged value before the ranks reduce it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from keepstep._guards.hang_report import HangReport
from keepstep._patching import wrapped
from keepstep_lightning._loops.data import evaluation_loops


def watch(trainer: Any, report: HangReport | None, pads: bool, cleanup: ExitStack) -> None:
    loops, stock = [trainer.fit_loop.epoch_loop, *evaluation_loops(trainer)], trainer.strategy.reduce
    cleanup.enter_context(wrapped(trainer.strategy, "reduce", partial(_reduce, report, pads)))
    checked = trainer.strategy.reduce
    _repoint(loops, stock, checked)
    cleanup.callback(_repoint, loops, checked, stock)
    for loop in loops if report else ():
        cleanup.enter_context(wrapped(loop._results, "_get_cache", partial(_check_metric, report)))


def _repoint(loops: Sequence[Any], old: Callable[..., Any], new: Callable[..., Any]) -> None:
    """A logged key outlives its run, and Lightning refuses to log it again with another function."""
    for sync in (logged.meta.sync for loop in loops for logged in loop._results.values()):
        if sync.fn == old:
            sync.fn = new
            sync._generate_sync_fn()


def _check_metric(report: Any, value_of: Callable[..., Any], logged: Any, on_step: bool) -> Any:
    """A torchmetrics Metric syncs inside its own `compute`."""
    is_due = not (logged.is_tensor or on_step) and logged.meta.on_epoch and logged._computed is None
    if is_due and logged.value._to_sync and logged.value._computed is None and not logged.value.process_group:
        report.before_syncing(logged.meta.name)
    return value_of(logged, on_step)


def _reduce(
    report: HangReport | None, pads: bool, reduce: Callable[..., Any], value: Any, *args: Any, **kwargs: Any
) -> Any:
    """Lightning reduces logged values in turn, whatever their keys."""
    logged = getattr(sys._getframe(1).f_locals.get("self"), "meta", None)
    if logged is not None and report and kwargs.get("group") is None:
        report.before_syncing(logged.name)
    if logged is not None and pads and not value.is_floating_point():
        value = value.float()  # the mean of uneven ranks' sample counts would be rounded down
    return reduce(value, *args, **kwargs)
