"""Stops ranks whose optimizers have different settings. A sharded engine would hide that for good."""

import functools
import inspect
from typing import Any

from torch import Tensor

from keepstep._distributed import Rider
from keepstep._errors import DriftError
from keepstep._report import fingerprint, rank_table
from keepstep._step import Host, Runner

_Settings = dict[tuple[int, str], str]  # by the parameter group and the name
_PLATEAU = (
    "A scheduler that follows a metric, as ReduceLROnPlateau does, needs the same value on every rank: "
    "average it over the ranks first."
)


class Settings:
    def __init__(self, host: Host, runner: Runner) -> None:
        self._host, self._coordinator = host, runner.coordinator
        self._engine, self._is_compared = runner.topology.engine, runner.topology.averages_with_first
        self._sent: tuple[_Settings, Rider] | None = None

    def _read(self) -> _Settings:
        optimizers = self._engine.stepping(self._host.optimizers()) if self._is_compared else []
        groups: list[tuple[Any, Any]] = [
            (type(each), group) for each in optimizers for group in each.param_groups
        ]
        found: _Settings = {}
        for index, (kind, group) in enumerate(groups):
            found[index, "optimizer"] = kind.__name__
            found |= {(index, name): _shown(group[name]) for name in _arguments(kind) if name in group}
        return found

    def send(self) -> None:
        own = self._read()
        # Code that sorts sharded parameters into groups may leave ranks with different numbers of them.
        self._sent = own, self._coordinator.send_along((len({index for index, _ in own}), fingerprint(own)))

    def judge(self) -> None:
        """Raises on all ranks. Collective."""
        if not (self._sent and (heard := self._sent[1].heard)):
            return
        own, self._sent, firsts = self._sent[0], None, dict[int, int]()
        for (groups, _), rank in heard.firsts().items():
            if (first := firsts.setdefault(groups, rank)) != rank and groups:
                raise DriftError(self._report(own, first, rank))

    def _report(self, own: _Settings, *ranks: int) -> str:
        one, other = (self._coordinator.share(own, rank) for rank in ranks)
        group, name = key = next(key for key in one | other if one.get(key) != other.get(key))
        values = enumerate(self._coordinator.gather(own.get(key)))
        what = {"lr": "learning rates", "optimizer": "optimizers"}.get(name, f"values of {name}")
        headline = (
            f"The ranks have different {what} at step {self._host.step_count()}, in parameter group {group}."
        )
        table = rank_table({rank: f"{name} = {value}" for rank, value in values if value is not None})
        return "\n".join([headline, table, *[_PLATEAU] * (name == "lr" and self._host.follows_a_metric())])


@functools.cache
def _arguments(kind: Any) -> tuple[str, ...]:
    """Other entries of a group are state, which some optimizers keep for their own shard."""
    inits = (vars(each)["__init__"] for each in kind.__mro__[:-1] if "__init__" in vars(each))
    names = {"lr", *(name for init in inits for name in inspect.signature(init).parameters)}
    return tuple(sorted(names - {"params"}))


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_shown, value))})"
    if isinstance(value, Tensor):  # reading one on a device would sync it
        return _shown(value.tolist()) if value.is_cpu and value.numel() < 8 else "a tensor"
    return str(value) if isinstance(value, int | float | str | None) else type(value).__name__
