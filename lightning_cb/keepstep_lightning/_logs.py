"""`self.log`: held back until its batch has succeeded, and shown to the guards before ranks reduce it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from keepstep._patching import overridden, replaced, wrapped
from keepstep._session import Logged, Session, SplitSpec, StepSpec
from keepstep_lightning._host import evaluation_loops

# The options of `log` that a rank needs to repeat a peer's call.
_SHARED = ["prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist"]
_SHARED += ["add_dataloader_idx", "metric_attribute"]


class _Holder(list[Logged]):
    def __init__(self, trainer: Any) -> None:
        self._results, self._connector = trainer._results, trainer._logger_connector

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        is_tensor, size = isinstance(value, torch.Tensor), options.get("batch_size")
        value = value.detach() if is_tensor and not options["enable_graph"] else value
        is_synced = options["sync_dist"] and not (options["rank_zero_only"] or options["sync_dist_group"])
        shared = {key: options[key] for key in _SHARED} if is_synced or not is_tensor else None
        step_value = getattr(value, "_forward_cache", None)
        # Only after the last part are the gradients, and so their norms, the batch's.
        reduction = "last" if hook == "on_after_backward" else reduction_of(options)
        self.append(Logged((hook, name), value, reduction, size, shared, options, step_value))
        if not self._results:  # Lightning does not ask an empty collection for its metrics
            self._connector.callback_metrics.update(self._results.metrics(True)["callback"])

    def with_held(self, metrics: Any, on_step: bool) -> Any:
        """A hook that reads `callback_metrics` in the pass sees this rank's held values, unsynced."""
        found, scratch = metrics(on_step), type(self._results)(self._results.training)
        scratch.dataloader_idx = self._results.dataloader_idx
        for entry in self:
            if on_step and entry.own and entry.own["on_step"]:
                scratch.log(*entry.key, entry.value, **entry.own | {"sync_dist": False, "batch_size": 1})
        for kind, values in scratch.metrics(on_step).items():
            found[kind].update(values)
        return found


def step_spec(trainer: Any, loader: Any) -> StepSpec:
    """Returns what the steps of all loops have in common."""
    return StepSpec(
        # The batch size finder removes all callbacks, and must see the failures.
        allows_remedies=bool(trainer.callbacks),
        splitting=SplitSpec(loader_batch_size=getattr(loader, "batch_size", None)),
    )


@contextmanager
def held_back(trainer: Any) -> Iterator[list[Logged]]:
    """Surrounds a pass, and gives the list that collects what it logs."""
    holder = _Holder(trainer)
    attributes = vars(trainer.lightning_module)
    forward = attributes.get("forward")
    hook_name = attributes["_current_fx_name"]
    try:
        with ExitStack() as patches:
            if (results := trainer._results) is not None:  # a prediction has none
                patches.enter_context(overridden(results, "log", holder.log))
                patches.enter_context(wrapped(results, "metrics", holder.with_held))
            yield holder
    except BaseException:
        attributes.pop("forward", None)  # Lightning points it at the step until the engine calls it
        attributes.update({"forward": forward} if forward else {}, _current_fx_name=hook_name)
        raise


def release(trainer: Any, logged: Sequence[Logged]) -> None:
    module = trainer.lightning_module
    for (hook, name), value, _, size, shared, options, step_value in logged:
        if step_value is not None:
            value._forward_cache = step_value
        if options:
            trainer._results.log(hook, name, value, **options | {"batch_size": size})
            continue
        assert shared is not None
        with replaced(module, "_current_fx_name", hook):
            filler = module.get_submodule(shared["metric_attribute"]) if value is None else value
            module.log(name, filler, batch_size=0, **shared)


def reduction_of(options: dict[str, Any]) -> str:
    return str(getattr(options["reduce_fx"], "__name__", options["reduce_fx"])).lower()


def watch_syncs(trainer: Any, session: Session, patches: ExitStack) -> None:
    loops, stock = [trainer.fit_loop.epoch_loop, *evaluation_loops(trainer)], trainer.strategy.reduce
    patches.enter_context(wrapped(trainer.strategy, "reduce", partial(_reduce, session)))
    _repoint(loops, stock, trainer.strategy.reduce)
    patches.callback(_repoint, loops, trainer.strategy.reduce, stock)
    for loop in loops:
        patches.enter_context(wrapped(loop._results, "_get_cache", partial(_check_metric, session)))


def sync_for_the_progress_bar(trainer: Any, session: Session, patches: ExitStack) -> None:
    """Only rank 0 has a bar. To show an epoch's values it syncs them, before the others would. Collective."""
    bar = trainer.progress_bar_callback
    is_shown = getattr(bar, "is_enabled", False) and trainer.is_global_zero

    def end_epoch(hook: Any, *args: Any, **kwargs: Any) -> None:
        _ = trainer.progress_bar_metrics
        hook(*args, **kwargs)

    if session.ranks.any(is_shown) and bar is not None:
        patches.enter_context(wrapped(bar, "on_train_epoch_end", end_epoch))


def _repoint(loops: list[Any], old: Any, new: Any) -> None:
    """A logged key outlives its run, and Lightning refuses to log it again with another function."""
    for sync in (logged.meta.sync for loop in loops for logged in loop._results.values()):
        if sync.fn == old:
            sync.fn = new
            sync._generate_sync_fn()


def _before_syncing(session: Session, name: str) -> None:
    advice = "Log the same keys, in the same order, on every rank."
    session.collective(f"logging {name!r} with sync_dist=True", advice)


def _check_metric(session: Session, value_of: Any, logged: Any, on_step: bool) -> Any:
    """A torchmetrics Metric syncs inside its own `compute`."""
    is_due = not (logged.is_tensor or on_step) and logged.meta.on_epoch and logged._computed is None
    if is_due and logged.value._to_sync and logged.value._computed is None and not logged.value.process_group:
        _before_syncing(session, logged.meta.name)
    return value_of(logged, on_step)


def _reduce(session: Session, reduce: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Lightning reduces logged values in turn, whatever their keys."""
    logged = getattr(sys._getframe(1).f_locals.get("self"), "meta", None)
    if logged is not None and kwargs.get("group") is None:
        _before_syncing(session, logged.name)
    if logged is not None and session.needs.uneven_ranks and not value.is_floating_point():
        value = value.float()  # the mean of uneven ranks' sample counts would be rounded down
    return reduce(value, *args, **kwargs)
