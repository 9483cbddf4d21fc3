"""What a pass adds up outside its result: torchmetrics states, running totals and collected outputs."""

import copy
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._step.attributes import Key
from keepstep._step.batches import fields
from keepstep._tree import read_all

_COLLECTIONS = frozenset({list, dict, defaultdict})
_REGISTRIES = ("_parameters", "_buffers", "_modules")
KEPT_ITEMS = 64  # Of a longer list a retry takes back only what was appended, and of a longer dict nothing.
Mark = dict[str, dict[Any, Any]]  # the value of each sum, and the length of each list


def _collections_of(keepers: Sequence[object]) -> dict[str, Any]:
    """Their lists and dicts, and the lists in those dicts. The model is the first, and goes unnamed."""
    own = {
        f"{type(keeper).__name__}.{name}" if place else name: value
        for place, keeper in enumerate(keepers)
        for name, value in vars(keeper).items()
        if type(value) in _COLLECTIONS and name[:2] != "__" and name not in _REGISTRIES
    }
    inner = {f"{n}[{k!r}]": v for n, each in own.items() if type(each) is not list for k, v in each.items()}
    return own | {name: value for name, value in inner.items() if type(value) is list}


class Collections:
    """The contents of some objects' lists and dicts. Of a long list only the length is kept."""

    def __init__(self, keepers: Sequence[object], largest: float = math.inf) -> None:
        found = _collections_of(keepers).values()
        self._saved = [(each, copy.copy(each)) for each in found if len(each) <= largest]
        self._lengths = [(each, len(each)) for each in found if len(each) > largest and type(each) is list]

    def have_changed(self) -> bool:
        is_resized = any(len(items) != length for items, length in self._lengths)
        return is_resized or any(_ids(collection) != _ids(contents) for collection, contents in self._saved)

    def restore(self) -> None:
        for collection, contents in self._saved:
            collection.clear()
            collection.extend(contents) if isinstance(contents, list) else collection.update(contents)
        for items, length in self._lengths:
            del items[length:]


def _ids(collection: Any) -> list[int]:
    return list(map(id, collection if isinstance(collection, list) else collection.values()))


def _is_result(value: Any) -> bool:
    """Notes that hold no tensor and no float are the user's own."""
    return isinstance(value, Tensor | float) or any(map(_is_result, (fields(value) or {}).values()))


def _states(metric: Any) -> dict[str, Any]:
    states = {name: getattr(metric, name) for name in metric._defaults}
    return {name: s.detach().clone() if isinstance(s, Tensor) else list(s) for name, s in states.items()}


def _reduction(metric: Any, state: str) -> str:
    return getattr(metric._reductions[state], "__name__", "").removeprefix("dim_zero_")


class SideEffects:
    """Also holds the modules' train or eval modes."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        keepers: Sequence[object],
        metrics: Sequence[Any],
        totals: Mapping[Key, nn.Module],
    ) -> None:
        self._modules, self._modes, self._totals = modules, read_all(modules, "training"), totals
        self._lists = {n: (v, len(v)) for n, v in _collections_of(keepers).items() if type(v) is list}
        self._metrics = [(metric, dict(vars(metric)), _states(metric)) for metric in metrics]

    def restore(self) -> None:
        for module, mode in zip(self._modules, self._modes, strict=True):
            if module.training != mode:
                module.training = mode
        for outputs, length in self._lists.values():
            if _is_result(outputs[length:]):
                del outputs[length:]
        for metric, attributes, states in self._metrics:
            vars(metric).update(attributes)
            for name, saved in states.items():  # in place, because a MetricCollection shares states
                if isinstance(saved, Tensor):
                    with torch.inference_mode(attributes[name].is_inference()), torch.no_grad():
                        attributes[name].copy_(saved)
                else:
                    attributes[name][:] = saved

    def _sums(self) -> dict[Key, dict[str, Any]]:
        """Each metric state that is a sum and each running total, with the dict that holds it."""
        found = {key: vars(module) for key, module in self._totals.items()}
        for metric, _, states in self._metrics:
            found |= {
                (id(metric), name): vars(metric) for name in states if _reduction(metric, name) == "sum"
            }
        return {key: own for key, own in found.items() if isinstance(own.get(key[1]), int | float | Tensor)}

    def _extremes(self) -> list[tuple[Any, str]]:
        found = [(metric, name) for metric, _, states in self._metrics for name in states]
        return [
            (m, n)
            for m, n in found
            if _reduction(m, n) in ("max", "min") and not getattr(m._defaults[n], "ndim", 1)
        ]

    def _outputs(self) -> dict[str, list[Any]]:
        """With the metric states that are lists, which a metric may replace."""
        found = {name: outputs for name, (outputs, _) in self._lists.items()}
        for place, (metric, _, states) in enumerate(self._metrics):
            own = {f"{type(metric).__name__}.{name} ({place + 1})": getattr(metric, name) for name in states}
            found |= {name: state for name, state in own.items() if isinstance(state, list)}
        return found

    def clear_sums(self) -> None:
        sums = self.mark()["sums"].items()
        self.set_sums({key: value * 0 for key, value in sums if type(value) is not int})
        for metric, name in self._extremes():
            vars(metric)[name] = metric._defaults[name].to(getattr(metric, name), copy=True)

    def disturb_metrics(self) -> None:
        """Shows which values a step computes from their running state."""
        sums = enumerate(self.mark()["sums"].items(), 2)
        self.set_sums({key: value + place**2 for place, (key, value) in sums if key not in self._totals})

    def set_sums(self, values: Mapping[Key, Any]) -> None:
        for key, own in self._sums().items():
            if key in values:
                own[key[1]] = values[key].clone() if isinstance(values[key], Tensor) else values[key]

    def mark(self) -> Mark:
        sums = {key: own[key[1]] + 0 for key, own in self._sums().items()}  # a copy, of a tensor or a number
        return {"sums": sums, "lists": {name: len(outputs) for name, outputs in self._outputs().items()}}

    def added_since(self, mark: Mark) -> Mark:
        now, sums = self.mark()["sums"], {}
        for key, before in mark["sums"].items():
            if key in now and getattr(before, "shape", ()) in ((), getattr(now[key], "shape", ())):
                sums[key] = now[key] - before
        lists = {name: outputs[mark["lists"].get(name, 0) :] for name, outputs in self._outputs().items()}
        extremes = {
            (id(m), f"{type(m).__name__}.{n}", _reduction(m, n)): getattr(m, n) for m, n in self._extremes()
        }
        return {
            "sums": sums,
            "lists": {n: items for n, items in lists.items() if _is_result(items)},
            "extremes": extremes,
        }

    def replace_added(self, mark: Mark, added: Mark) -> None:
        """As if only `added` had been added since the mark."""
        self.set_sums({key: mark["sums"][key] + value for key, value in added["sums"].items()})
        for name, items in added["lists"].items():
            self._outputs()[name][mark["lists"][name] :] = items

    def batch_value(self, metric: Any) -> Any:
        """What a torchmetrics Metric computes from its updates since. None if its states do not tell."""
        before = next((states for known, _, states in self._metrics if known is metric), {})
        twin = copy.copy(metric)
        for name, saved in before.items():
            if isinstance(now := getattr(metric, name), list):
                vars(twin)[name] = now[len(saved) :]
            elif _reduction(metric, name) == "sum":
                vars(twin)[name] = now - saved
            else:
                return None
        value = type(metric).compute(twin) if before else None  # the class's method does not sync
        return value.squeeze() if isinstance(value, Tensor) else None
