"""Stops ranks whose optimizers have different settings. A sharded engine would hide that for good.

A hash of the settings goes along with each batch's vote. The values are exchanged only if the hashes differ.
"""

import functools
import inspect
from typing import NamedTuple

from torch import Tensor

from keepstep._distributed import DeferredVote
from keepstep._errors import DriftError
from keepstep._report import fingerprint, rank_table
from keepstep._step import Host, Runner

# Each value is kept as text, under the index of its parameter group and its name.
_Values = dict[tuple[int, str], str]
_PLURALS = {"lr": "learning rates", "optimizer": "optimizers"}
_PLATEAU = (
    "A scheduler that follows a metric, as ReduceLROnPlateau does, needs the same value on every rank: "
    "average it over the ranks first."
)


class _Sent(NamedTuple):
    values: _Values
    vote: DeferredVote


class Settings:
    """Compares the optimizers' settings during one training loop. All ranks make the same calls."""

    def __init__(self, host: Host, runner: Runner) -> None:
        self._host = host
        self._coordinator = runner.coordinator
        self._engine = runner.topology.engine
        # A rank that averages no gradient with rank 0 trains other weights, and may have other settings.
        self._is_compared = runner.topology.averages_with_first
        self._sent: _Sent | None = None

    def send(self) -> None:
        values = self._read()
        group_count = len({index for index, _ in values})
        self._sent = _Sent(values, self._coordinator.send_along((group_count, fingerprint(values))))

    def judge(self) -> None:
        """Raises DriftError on all ranks, if a vote has brought hashes that differ."""
        if self._sent is None or self._sent.vote.heard is None:
            return
        values = self._sent.values
        answers = self._sent.vote.heard
        self._sent = None
        # Code that sorts sharded parameters into groups may leave ranks with different numbers of groups.
        # So only those with equally many are compared.
        first_ranks: dict[int, int] = {}
        for (group_count, _), rank in answers.firsts().items():
            first_rank = first_ranks.setdefault(group_count, rank)
            if first_rank != rank and group_count > 0:
                raise DriftError(self._report(values, first_rank, rank))

    def _read(self) -> _Values:
        values: _Values = {}
        if not self._is_compared:
            return values
        index = 0
        for optimizer in self._engine.inner_optimizers(self._host.optimizers()):
            cls: type = type(optimizer)
            for group in optimizer.param_groups:
                values[index, "optimizer"] = cls.__name__
                for name in _arguments(cls):
                    if name in group:
                        values[index, name] = _shown(group[name])
                index += 1
        return values

    def _report(self, own: _Values, first_rank: int, second_rank: int) -> str:
        """Finds a setting in which the two ranks differ, and shows every rank's value of it. Collective."""
        first = self._coordinator.share(own, first_rank)
        second = self._coordinator.share(own, second_rank)
        group, name = next(key for key in first | second if first.get(key) != second.get(key))
        values = self._coordinator.gather(own.get((group, name)))

        what = _PLURALS.get(name, f"values of {name}")
        lines = [
            f"The ranks have different {what} at step {self._host.step_count()}, in parameter group {group}.",
            rank_table({rank: f"{name} = {value}" for rank, value in enumerate(values) if value is not None}),
        ]
        if name == "lr" and self._host.follows_a_metric():
            lines.append(_PLATEAU)
        return "\n".join(lines)


@functools.cache
def _arguments(cls: type) -> tuple[str, ...]:
    """Returns the constructor's arguments. A group's other entries are state, which may be a shard's own."""
    names = {"lr"}
    for base in cls.__mro__:
        if base is not object and "__init__" in vars(base):
            names.update(inspect.signature(vars(base)["__init__"]).parameters)
    return tuple(sorted(names - {"params"}))


def _shown(value: object) -> str:
    """Returns text that is the same on all ranks if the value is. A `repr` could hold an address."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_shown, value))})"
    if isinstance(value, Tensor):
        # Reading a tensor on a device would sync it.
        if value.is_cpu and value.numel() < 8:
            return _shown(value.tolist())
        return "a tensor"
    if isinstance(value, int | float | str | None):
        return str(value)
    return type(value).__name__
