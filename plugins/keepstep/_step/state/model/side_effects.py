"""What a pass adds up outside its result: torchmetrics states and collected outputs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._containers.batches import fields
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._tree import read_all

Key = tuple[int, str]  # a metric's id, because its hash changes, and the name of a state
Mark = dict[str, dict[Any, Any]]  # the value of each sum, and the length of each list


def _is_result(value: Any) -> bool:
    """Notes that hold no tensor and no float are the user's own."""
    return isinstance(value, Tensor | float) or any(map(_is_result, (fields(value) or {}).values()))


def _copy_of(state: Any) -> Any:
    """A large state, such as a confusion matrix, must not take the device's memory twice."""
    if not isinstance(state, Tensor):
        return list(state)
    return HostCopy(state) if state.numel() > SMALL else state.detach().clone()


def _tensor_in(saved: Tensor | HostCopy) -> Tensor:
    return saved.values if isinstance(saved, HostCopy) else saved


def _states(metric: Any) -> dict[str, Any]:
    return {name: _copy_of(getattr(metric, name)) for name in metric._defaults}


def _reduction(metric: Any, state: str) -> str:
    return getattr(metric._reductions[state], "__name__", "").removeprefix("dim_zero_")


class SideEffects:
    """Also holds the modules' train or eval modes."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        collections: Callable[[], Mapping[object, Any]],
        metrics: Sequence[Any],
    ) -> None:
        """`collections` gives those in which a pass may collect its outputs, by their names or places."""
        self._modules = modules
        self._modes = read_all(modules, "training")
        self._collections = collections
        self._metrics = [(metric, dict(vars(metric)), _states(metric)) for metric in metrics]

    def restore(self) -> None:
        for module, mode in zip(self._modules, self._modes, strict=True):
            if module.training != mode:
                module.training = mode
        for metric, attributes, states in self._metrics:
            vars(metric).update(attributes)
            for name, saved in states.items():  # in place, because a MetricCollection shares states
                if isinstance(saved, Tensor | HostCopy):
                    with torch.inference_mode(attributes[name].is_inference()), torch.no_grad():
                        attributes[name].copy_(_tensor_in(saved))
                else:
                    attributes[name][:] = saved

    def _sums(self) -> dict[Key, dict[str, Any]]:
        """Each metric state that is a sum, with the dict that holds it."""
        found: dict[Key, dict[str, Any]] = {}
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

    def _outputs(self) -> dict[object, list[Any]]:
        """With the metric states that are lists, which a metric may replace."""
        found = {name: each for name, each in self._collections().items() if type(each) is list}
        for place, (metric, _, states) in enumerate(self._metrics):
            own = {f"{type(metric).__name__}.{name} ({place + 1})": getattr(metric, name) for name in states}
            found |= {name: state for name, state in own.items() if isinstance(state, list)}
        return found

    def clear_sums(self) -> None:
        sums = self.mark()["sums"].items()
        self.set_sums({key: value * 0 for key, value in sums if type(value) is not int})
        for metric, name in self._extremes():
            vars(metric)[name] = metric._defaults[name].to(getattr(metric, name), copy=True)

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
        outputs = self._outputs()
        lists = {name: outputs[name][length:] for name, length in mark["lists"].items() if name in outputs}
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
                vars(twin)[name] = now - _tensor_in(saved).to(now.device)
            else:
                return None
        value = type(metric).compute(twin) if before else None  # the class's method does not sync
        return value.squeeze() if isinstance(value, Tensor) else None
