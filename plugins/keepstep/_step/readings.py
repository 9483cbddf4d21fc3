"""The numbers that a probe has returned, logged and counted, each under its path."""

import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._containers.arrays import is_numpy
from keepstep._containers.batches import fields
from keepstep._report import fingerprint
from keepstep._step.state.model.attributes import Attributes, Key
from keepstep._step.step import Logged, Result
from keepstep._tensors import is_plain

Path = tuple[Any, ...]
LOSS: Path = ("loss",)
FLIPS = 0.02  # the share of its predictions that rounding may change in a batch, besides one
_LARGE = 2**16  # elements
_ITEMS = 32  # of a list. A longer one has an item for each sample.


class Digest(NamedTuple):
    kind: str  # "float", "integer", "list", whose items have digests of their own, "text" or "object"
    shape: tuple[int, ...] = ()
    value: float = 0.0  # linear in a tensor's elements. Of a text, a flag or None, its hash.
    magnitude: float = 0.0  # the sum of the elements' absolute values
    rows: Sequence[float] = ()  # that sum for each row
    is_whole: bool = False  # whether all are whole numbers, as counts are


def by_key(logged: Sequence[Logged]) -> dict[Any, Logged]:
    """A pass may log one name several times."""
    seen: Counter[object] = Counter()
    found = {}
    for entry in logged:
        seen[entry.key] += 1
        found[(*entry.key, seen[entry.key])] = entry
    return found


def of_result(result: Result) -> dict[str, Any]:
    """Its values, in the containers that give them their paths."""
    logged, loss = by_key(result.logged).items(), result.loss
    values = {"loss": None if loss is None else loss.sum(), "outputs": result.outputs}
    return values | {
        "logged": {k: e.value for k, e in logged if isinstance(e.value, Tensor)},
        "batch_size": {k: e.batch_size for k, e in logged},
    }


def of_attributes(attributes: Attributes, also: Iterable[Key]) -> dict[str, dict[Key, Any]]:
    """What a pass has set them to, and what it has added to those that are numbers.

    Those in `also` are there even if the pass has set them to what they were.
    """
    found: dict[str, dict[Key, Any]] = {"set": {}, "added": {}}
    for key, value in (attributes.changed() | attributes.current(also)).items():
        if isinstance(value, Tensor):
            value = value.detach().clone()  # It may be the old tensor, which is about to be put back.
        elif not isinstance(value, int | float | str) and fields(value) is None:
            continue
        found["set"][key] = value
        before = attributes.saved(key)
        if before is None:  # A total may begin with its first term.
            before = 0
        is_alike = getattr(before, "shape", ()) in ((), getattr(value, "shape", ()))
        if _can_subtract(before) and _can_subtract(value) and is_alike:
            found["added"][key] = value - (before.to(value.device) if _are_tensors(before, value) else before)
    return found


def _are_tensors(*values: object) -> bool:
    return all(isinstance(each, Tensor) for each in values)


def _can_subtract(value: object) -> bool:
    if isinstance(value, Tensor):
        return is_plain(value) and value.dtype is not torch.bool
    return isinstance(value, int | float) and not isinstance(value, bool)


def digests(value: Any, path: Path = ()) -> Iterator[tuple[Path, Digest]]:
    if is_numpy(value) and hasattr(value, "dtype") and value.dtype.kind in "biuf":
        value = torch.tensor(value.copy())
    elif is_numpy(value) and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bool | str | bytes | None):
        yield path, Digest("text", value=fingerprint(value) % 2**48)
    elif isinstance(value, numbers.Real):
        kind = "integer" if isinstance(value, numbers.Integral) else "float"
        yield path, Digest(kind, (), float(value), abs(float(value)), (), float(value).is_integer())
    elif isinstance(value, Tensor) and is_plain(value.detach()) and not value.is_complex():
        yield path, _of_tensor(value.detach())
    elif (contents := fields(value)) is None:
        yield path, Digest("object")
    elif type(value) in (list, tuple):
        yield path, Digest("list", (len(value),))
        for index, item in enumerate(value[:_ITEMS]):
            yield from digests(item, (*path, index))
    else:
        for key, item in contents.items():
            yield from digests(item, (*path, key))


def _of_tensor(values: Tensor) -> Digest:
    kind = "float" if values.is_floating_point() else "integer"
    flat = values.flatten()
    sample = flat[:: len(flat) // _LARGE + 1].cpu().double()
    value = float(sample @ torch.linspace(1, 0.5, len(sample), dtype=sample.dtype, device="cpu"))
    rows: list[float] = []
    if len(flat):
        matrix = flat.view(len(values) if values.ndim else 1, -1)
        # It takes a small share at a time, as the device may have no room for a second copy.
        at_once = max(_LARGE, len(flat) // 64)
        for block in matrix.split(max(1, at_once // matrix.shape[1])):
            parts = [part.float().abs().nan_to_num(0, 0, 0).sum(1) for part in block.split(at_once, 1)]
            rows += torch.stack(parts).sum(0).tolist()
    return Digest(kind, tuple(values.shape), value, sum(rows), rows, bool((sample == sample.round()).all()))


def name_of(path: Path, labels: Mapping[Path, str]) -> str:
    """`labels` has those of the attributes."""
    kind, *rest = path
    if path[:2] in labels:
        return f"the attribute {labels[path[:2]]}"
    if kind in ("logged", "batch_size"):
        return f"the logged {rest[0][1]!r}" if kind == "logged" else f"the batch_size of {rest[0][1]!r}"
    if kind in ("sums", "extremes"):
        return f"what it adds to {rest[0][1]}"
    if kind == "lists":
        return f"what it appends to {rest[0]}"
    return "the loss" if path == LOSS else "its output" + "".join(f"[{key!r}]" for key in rest)
