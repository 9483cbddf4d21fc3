"""Watches the reductions of logged values over the ranks.

Lightning reduces each value with a collective that carries no key. Ranks that log different keys would
silently average one value with another, and a rank that logs fewer would leave its peers waiting.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from keepstep._patching import wrapped
from keepstep._session import Session
from keepstep_lightning._host import evaluation_loops

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric


def watch_syncs(trainer: "Trainer", session: Session, patches: ExitStack) -> None:
    """Has the ranks compare the key of each logged value before they reduce it."""
    collections = [trainer.fit_loop.epoch_loop._results]
    collections += [loop._results for loop in evaluation_loops(trainer)]
    original = trainer.strategy.reduce
    patches.enter_context(wrapped(trainer.strategy, "reduce", partial(_reduce, session)))
    watching = trainer.strategy.reduce
    _swap_sync_function(collections, original, watching)
    patches.callback(_swap_sync_function, collections, watching, original)
    for results in collections:
        patches.enter_context(wrapped(results, "_get_cache", partial(_read_value, session)))


def sync_for_the_progress_bar(trainer: "Trainer", session: Session, patches: ExitStack) -> None:
    """Has all ranks sync an epoch's values at the moment when rank 0 does, to show them. Collective.

    Only rank 0 has a bar. The others would sync later, after collectives in the user's `on_train_epoch_end`.
    """
    bar = trainer.progress_bar_callback
    is_shown = getattr(bar, "is_enabled", False) and trainer.is_global_zero

    def sync_first(hook: Callable[..., None], *args: object, **kwargs: object) -> None:
        _ = trainer.progress_bar_metrics  # To read the property is to sync.
        hook(*args, **kwargs)

    if session.ranks.any(is_shown) and bar is not None:
        patches.enter_context(wrapped(bar, "on_train_epoch_end", sync_first))


def _swap_sync_function(
    collections: Sequence["_ResultCollection"], old: object, new: Callable[..., object]
) -> None:
    """A logged key outlives its run, and Lightning refuses to log it again with another function."""
    for results in collections:
        for logged in results.values():
            sync = logged.meta.sync
            if sync.fn == old:
                sync.fn = new
                sync._generate_sync_fn()


def _reduce(
    session: Session, reduce: Callable[..., object], tensor: Tensor, *args: object, **kwargs: object
) -> object:
    """Wraps `strategy.reduce`, which is not told the key of a logged value.

    The direct caller is then Lightning's record of that value, so no Python frame may come between the two.
    """
    meta = getattr(sys._getframe(1).f_locals.get("self"), "meta", None)
    if meta is not None:
        if kwargs.get("group") is None:
            _compare_key(session, meta.name)
        if session.needs.uneven_ranks and not tensor.is_floating_point():
            # This is the count of samples, whose mean over uneven ranks would be rounded down.
            tensor = tensor.float()
    return reduce(tensor, *args, **kwargs)


def _read_value(
    session: Session, get_cache: Callable[..., Tensor | None], logged: "_ResultMetric", on_step: bool
) -> Tensor | None:
    """A torchmetrics Metric syncs inside its own `compute`, and not through the strategy."""
    if not on_step and _will_sync_metric(logged):
        _compare_key(session, logged.meta.name)
    return get_cache(logged, on_step)


def _will_sync_metric(logged: "_ResultMetric") -> bool:
    """Tells whether reading the epoch's value computes a Metric over all ranks, with no cache to serve it."""
    if logged.is_tensor or not logged.meta.on_epoch or logged._computed is not None:
        return False
    metric = logged.value
    return bool(metric._to_sync) and metric._computed is None and not metric.process_group


def _compare_key(session: Session, name: str) -> None:
    advice = "Log the same keys, in the same order, on every rank."
    session.collective(f"logging {name!r} with sync_dist=True", advice)
