"""The checkpoint's `keepstep` entry, which has a part for each guard with something to keep.

Whatever is wrong with the entry costs one warning, and never the resume.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from keepstep._guards.base import Checkpoint, Guard
from keepstep._report import listing, warn

KEY = "keepstep"
_FORMAT = 1


class Deferred(NamedTuple):
    """A part that is slow to work out, so that this is done only if a checkpoint is written."""

    make: Callable[[], object]


def is_count(value: object) -> bool:
    """Tells whether a stored value is a count that the ranks can exchange."""
    return type(value) is int and 0 <= value < 2**62


def collect(
    guards: Iterable[Guard], checkpoint: Checkpoint | None, earlier: Mapping[str, object]
) -> dict[str, object]:
    """Returns the guards' parts, over the `earlier` ones that a former job on the model has left."""
    parts = dict(earlier)
    for guard in guards:
        state = guard.save(checkpoint)
        if state:
            parts[guard.part] = state
        elif state is not None:
            parts.pop(guard.part, None)
    return parts


def write(parts: Mapping[str, object]) -> dict[str, object]:
    """Returns the entry, which is empty if there is nothing to keep."""
    if not parts:
        return {}
    entry: dict[str, object] = {"version": _FORMAT}
    for name, part in parts.items():
        if isinstance(part, Deferred):
            part = part.make()
        entry[name] = part
    return entry


def read(entry: object, guards: Sequence[Guard], checkpoint: Checkpoint) -> dict[str, object]:
    """Returns those of the guards' parts that are there and whole."""
    if isinstance(entry, dict) and not entry:
        return {}
    if not (isinstance(entry, dict) and is_count(entry.get("version")) and entry["version"] == _FORMAT):
        warn("The checkpoint's `keepstep` entry is damaged, or from a newer keepstep. Resuming without it.")
        return {}
    parts = {}
    damaged = []
    for guard in guards:
        if guard.part not in entry:
            continue
        if guard.is_whole(entry[guard.part], checkpoint):
            parts[guard.part] = entry[guard.part]
        else:
            damaged.append(guard.part)
    if damaged:
        warn(f"The checkpoint's `keepstep` entry is damaged. Resuming without its {listing(damaged)}.")
    return parts
