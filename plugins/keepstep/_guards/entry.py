"""The checkpoint's `keepstep` entry. Whatever is wrong with it costs one warning, and never the resume."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from keepstep._guards.base import Guard
from keepstep._report import listing, warn

KEY, _FORMAT = "keepstep", 1
# What a model's guards had learnt when their session closed, for a later run or a later save.
remembered: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


class Deferred(NamedTuple):
    """A part that is worked out only if a checkpoint is written."""

    make: Callable[[], object]


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def add(checkpoint: dict[str, Any], parts: dict[str, Any]) -> None:
    parts = {name: part.make() if isinstance(part, Deferred) else part for name, part in parts.items()}
    if parts:
        checkpoint[KEY] = {**checkpoint.get(KEY, {}), "version": _FORMAT, **parts}


def collect(checkpoint: dict[str, Any], model: nn.Module, guards: Iterable[Guard]) -> dict[str, Any]:
    return remembered.get(model, {}) | {g.part: state for g in guards if (state := g.save(checkpoint))}


def read(checkpoint: dict[str, Any], guards: Sequence[Guard]) -> dict[str, Any]:
    """The guards' parts that are there and whole."""
    entry = checkpoint.get(KEY, {"version": _FORMAT})
    if not (isinstance(entry, dict) and is_count(entry.get("version")) and entry["version"] == _FORMAT):
        warn("The checkpoint's `keepstep` entry is damaged, or from a newer keepstep. Resuming without it.")
        return {}
    is_whole = {g.part: g.is_whole(entry[g.part], checkpoint) for g in guards if g.part in entry}
    if damaged := [part for part in is_whole if not is_whole[part]]:
        warn(f"The checkpoint's `keepstep` entry is damaged. Resuming without its {listing(damaged)}.")
    return {part: entry[part] for part in is_whole if is_whole[part]}
