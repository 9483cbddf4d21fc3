"""What a pass adds up outside its result: torchmetrics states and collected outputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from keepstep._containers.batches import BATCHES
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._tree import read_all

if TYPE_CHECKING:
    from torchmetrics import Metric

# A metric's id, because its hash changes, and the name of one of its states.
Key = tuple[int, str]
# This has the value of each sum under "sums", and the length of each list under "lists". It is a plain dict,
# so that the microbatches' marks are compared and merged like any other output.
Mark = dict[str, dict[Any, Any]]

_SavedState = Tensor | HostCopy | list[object]


class _SavedMetric(NamedTuple):
    metric: Metric
    attributes: dict[str, Any]
    states: dict[str, _SavedState]

    @classmethod
    def of(cls, metric: Metric) -> _SavedMetric:
        states = {name: _copy_of(getattr(metric, name)) for name in metric._defaults}
        return cls(metric, dict(vars(metric)), states)

    def restore(self) -> None:
        vars(self.metric).update(self.attributes)
        # The states are written in place, because the metrics of a MetricCollection share them.
        for name, saved in self.states.items():
            state = self.attributes[name]
            if isinstance(saved, list):
                state[:] = saved
            else:
                with torch.inference_mode(state.is_inference()), torch.no_grad():
                    state.copy_(_tensor_in(saved))


def _copy_of(state: Tensor | list[object]) -> _SavedState:
    if not isinstance(state, Tensor):
        return list(state)
    # A large state, such as a confusion matrix, must not take the device's memory twice.
    if state.numel() > SMALL:
        return HostCopy(state)
    return state.detach().clone()


def _tensor_in(saved: Tensor | HostCopy) -> Tensor:
    if isinstance(saved, HostCopy):
        return saved.values
    return saved


def _reduction(metric: Metric, state: str) -> str:
    """Returns how the ranks combine a state, such as "sum" or "max"."""
    return getattr(metric._reductions[state], "__name__", "").removeprefix("dim_zero_")


def _is_result(value: object) -> bool:
    """Notes that hold no tensor and no float are the user's own."""
    return any(isinstance(leaf, Tensor | float) for leaf in BATCHES.leaves(value))


class SideEffects:
    """A snapshot of the metrics and of the modules' train or eval modes.

    It also measures what a pass adds to the metrics and to lists of outputs, so that a split can replace
    what its microbatches have added with what the whole batch would have.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        collections: Callable[[], Mapping[object, object]],
        metrics: Sequence[Metric],
    ) -> None:
        """`collections` gives those in which a pass may collect its outputs, by their names or paths."""
        self._modules = modules
        self._modes = read_all(modules, "training")
        self._collections = collections
        self._metrics = [_SavedMetric.of(metric) for metric in metrics]

    def restore(self) -> None:
        for module, mode in zip(self._modules, self._modes, strict=True):
            if module.training != mode:
                module.training = mode
        self.restore_metrics()

    def restore_metrics(self) -> None:
        for saved in self._metrics:
            saved.restore()

    def clear_sums(self) -> None:
        """Starts the sums and extremes anew, since a large sum would round away what a probe adds."""
        sums = self.mark()["sums"]
        self.set_sums({key: value * 0 for key, value in sums.items() if type(value) is not int})
        for metric, name in self._extremes():
            vars(metric)[name] = metric._defaults[name].to(getattr(metric, name), copy=True)

    def set_sums(self, values: Mapping[Key, object]) -> None:
        for metric, name in self._sums():
            key = (id(metric), name)
            if key not in values:
                continue
            value = values[key]
            if isinstance(value, Tensor):
                value = value.clone()
            vars(metric)[name] = value

    def mark(self) -> Mark:
        # Adding zero copies a tensor or a number alike.
        sums = {(id(metric), name): vars(metric)[name] + 0 for metric, name in self._sums()}
        lengths = {name: len(outputs) for name, outputs in self._outputs().items()}
        return {"sums": sums, "lists": lengths}

    def added_since(self, mark: Mark) -> Mark:
        """Returns what each sum has grown by, the results that each list has got, and the extremes."""
        now = self.mark()["sums"]
        sums = {}
        for key, before in mark["sums"].items():
            if key in now and getattr(before, "shape", ()) in ((), getattr(now[key], "shape", ())):
                sums[key] = now[key] - before
        outputs = self._outputs()
        lists = {}
        for name, length in mark["lists"].items():
            if name in outputs and _is_result(outputs[name][length:]):
                lists[name] = outputs[name][length:]
        extremes = {}
        for metric, name in self._extremes():
            label = f"{type(metric).__name__}.{name}"
            extremes[id(metric), label, _reduction(metric, name)] = getattr(metric, name)
        return {"sums": sums, "lists": lists, "extremes": extremes}

    def replace_added(self, mark: Mark, added: Mark) -> None:
        """Leaves the sums and lists as if only `added` had been added since the mark."""
        self.set_sums({key: mark["sums"][key] + value for key, value in added["sums"].items()})
        for name, items in added["lists"].items():
            self._outputs()[name][mark["lists"][name] :] = items

    def batch_value(self, metric: Metric) -> Tensor | None:
        """Returns what the metric computes from its updates since, or None if its states do not tell."""
        before = next((saved.states for saved in self._metrics if saved.metric is metric), None)
        if not before:
            return None
        twin = copy.copy(metric)
        for name, saved in before.items():
            now = getattr(metric, name)
            if isinstance(saved, list) and isinstance(now, list):
                vars(twin)[name] = now[len(saved) :]
            elif not isinstance(saved, list) and _reduction(metric, name) == "sum":
                vars(twin)[name] = now - _tensor_in(saved).to(now.device)
            else:
                return None
        # The instance's own `compute` would sync with the other ranks.
        value = type(metric).compute(twin)
        if not isinstance(value, Tensor):
            return None
        return value.squeeze()

    def _states_reduced_by(self, *reductions: str) -> Iterator[tuple[Metric, str]]:
        for saved in self._metrics:
            for name in saved.states:
                if _reduction(saved.metric, name) in reductions:
                    yield saved.metric, name

    def _sums(self) -> Iterator[tuple[Metric, str]]:
        for metric, name in self._states_reduced_by("sum"):
            if isinstance(vars(metric).get(name), int | float | Tensor):
                yield metric, name

    def _extremes(self) -> Iterator[tuple[Metric, str]]:
        """Yields the states that are a single maximum or minimum."""
        for metric, name in self._states_reduced_by("max", "min"):
            if getattr(metric._defaults[name], "ndim", None) == 0:
                yield metric, name

    def _outputs(self) -> dict[object, list[object]]:
        """Returns the lists of outputs and the metrics' list states. Each may have been replaced since."""
        found = {name: each for name, each in self._collections().items() if type(each) is list}
        for number, saved in enumerate(self._metrics, start=1):
            for name in saved.states:
                state = getattr(saved.metric, name)
                if isinstance(state, list):
                    found[f"{type(saved.metric).__name__}.{name} ({number})"] = state
        return found
