"""Holds back `self.log` during a pass, so that each value is logged once, and only if its batch counts."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._patching import overridden, replaced, wrapped
from keepstep._step.merging import Outcome, batch_value, weighted_mean
from keepstep._step.traces import Traces
from keepstep._suite import Stage

# The options of `log` that a rank needs to repeat a peer's call.
_PORTABLE = ["prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist"]
_PORTABLE += ["add_dataloader_idx", "metric_attribute"]
_LOSS_NAME = re.compile("loss|nll|entropy", re.IGNORECASE)


class Entry(NamedTuple):
    hook: str
    name: str
    value: Any
    options: dict[str, Any]
    step_value: Any  # what a torchmetrics Metric made of this pass alone


class _Holder(list[Entry]):
    def __init__(self, trainer: Any) -> None:
        self._results, self._connector = trainer._results, trainer._logger_connector

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        value = value.detach() if isinstance(value, Tensor) and not options.get("enable_graph") else value
        self.append(Entry(hook, name, value, options, getattr(value, "_forward_cache", None)))
        if not self._results:  # Lightning does not ask an empty collection for its metrics
            self._connector.callback_metrics.update(self._results.metrics(True)["callback"])

    def with_held(self, metrics: Callable[[bool], Any], on_step: bool) -> Any:
        """A hook that reads `callback_metrics` in the pass sees this rank's held values, unsynced."""
        found, scratch = metrics(on_step), type(self._results)(self._results.training)
        scratch.dataloader_idx = self._results.dataloader_idx
        for entry in (entry for entry in self if on_step and entry.options["on_step"]):
            options = entry.options | {"sync_dist": False, "batch_size": 1}
            scratch.log(entry.hook, entry.name, entry.value, **options)
        for kind, values in scratch.metrics(on_step).items():
            found[kind].update(values)
        return found


@contextmanager
def held(trainer: Any) -> Iterator[list[Entry]]:
    """Around one pass. It also tidies what Lightning leaves on the module if the pass fails."""
    holder, results, attributes = _Holder(trainer), trainer._results, vars(trainer.lightning_module)
    forward, hook_name = attributes.get("forward"), attributes["_current_fx_name"]
    try:
        with overridden(results, "log", holder.log), wrapped(results, "metrics", holder.with_held):
            yield holder
    except BaseException:
        attributes.pop("forward", None)  # it points at the step until the engine's wrapper calls it
        attributes.update({"forward": forward} if forward else {}, _current_fx_name=hook_name)
        raise


def release(trainer: Any, entries: Sequence[Entry], stage: Stage) -> None:
    """Logs a batch's entries. Collective."""
    if not stage.stepper.rules.is_uneven:
        _log(trainer, entries)
        return
    # A rank with no batch or no loss has logged less, yet must take part in what its peers sync.
    own = {(entry.hook, entry.name): entry for entry in entries if _is_shared(entry)}
    _log(trainer, [entry for entry in entries if not _is_shared(entry)])
    described = {
        key: (float(e.value) if isinstance(e.value, Tensor) else None, {k: e.options[k] for k in _PORTABLE})
        for key, e in own.items()
    }
    everyone = stage.coordinator.gather(described)
    for key in dict.fromkeys(key for logged in everyone for key in logged):
        if key in own:
            _log(trainer, [own[key]])
        else:
            peers = [logged[key] for logged in everyone if key in logged]
            _log_neutral(trainer.lightning_module, key[0], key[1], peers)


def _log(trainer: Any, entries: Sequence[Entry]) -> None:
    for entry in entries:
        if entry.step_value is not None:
            entry.value._forward_cache = entry.step_value
        trainer._results.log(entry.hook, entry.name, entry.value, **entry.options)


def _is_shared(entry: Entry) -> bool:
    options = entry.options
    is_synced = options["sync_dist"] and not options["rank_zero_only"] and options["sync_dist_group"] is None
    return bool(is_synced or not isinstance(entry.value, Tensor))


def _log_neutral(
    module: Any, hook: str, name: str, peers: Sequence[tuple[float | None, dict[str, Any]]]
) -> None:
    """Logs the value that leaves the result over the other ranks as it is."""
    values, options = [value for value, _ in peers if value is not None], peers[0][1]
    if not values:
        neutral = module.get_submodule(options["metric_attribute"])
    else:
        neutral = 0.0 if reduction_of(options) == "sum" else sum(values) / len(values)
    with replaced(module, "_current_fx_name", hook):
        module.log(name, neutral, batch_size=0, **options)


def reduction_of(options: dict[str, Any]) -> str:
    reduction = options.get("reduce_fx", "mean")
    return str(getattr(reduction, "__name__", reduction)).lower()


def merge(outcomes: Sequence[Outcome], traces: Traces, loader_size: int | None) -> list[Entry]:
    """What the unsplit batch would have logged. Each outcome's value is the entries of one pass."""
    if len(outcomes) == 1:
        return list(outcomes[0].value)
    columns: dict[tuple[str, str, int], list[Outcome]] = {}
    for outcome in outcomes:
        seen: Counter[tuple[str, str]] = Counter()
        for entry in outcome.value:
            seen[entry[:2]] += 1
            columns.setdefault((entry.hook, entry.name, seen[entry[:2]]), []).append(
                outcome._replace(value=entry)
            )
    return [_merged_entry(column, traces, loader_size) for column in columns.values()]


def _merged_entry(column: Sequence[Outcome], traces: Traces, loader_size: int | None) -> Entry:
    entries: list[Entry] = [outcome.value for outcome in column]
    last, weights, samples = entries[-1], [o.share for o in column], [o.samples for o in column]
    if not isinstance(last.value, Tensor):
        if any(entry.step_value is None for entry in entries):
            return last
        exact = batch_value(last.value, traces)
        return last._replace(
            step_value=weighted_mean([e.step_value for e in entries], weights) if exact is None else exact
        )
    options, sizes = dict(last.options), [entry.options.get("batch_size") for entry in entries]
    is_fixed = len(set(sizes)) == 1 and sizes != samples and sizes[0] in (None, 1, sum(samples), loader_size)
    if not is_fixed and None not in sizes:
        options["batch_size"] = sum(size or 0 for size in sizes)
        weights = (
            weights if sizes == samples and _LOSS_NAME.search(last.name) else [size or 0 for size in sizes]
        )
    reduction, values = reduction_of(options), [entry.value for entry in entries]
    is_mean = reduction not in ("sum", "min", "max")
    value = weighted_mean(values, weights) if is_mean else getattr(torch, reduction)(torch.stack(values))
    return last._replace(value=value, options=options)
