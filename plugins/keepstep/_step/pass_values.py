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

# It leads to one of a pass's values. The first item is the kind, such as "loss", "outputs" or "logged".
Path = tuple[Any, ...]
LOSS: Path = ("loss",)
# Rounding may change this share of a batch's predictions, and one more.
FLIPS = 0.02
# Of a tensor with more elements than this, only a sample goes into the digest's value.
_LARGE = 2**16
# Only so many items of a list are read. A longer one has an item for each sample.
_ITEMS = 32


class Digest(NamedTuple):
    """A few numbers on the host that stand for a value, so that no probe's tensors need to be kept."""

    # One of "float", "integer", "text", "object" and "list". A list's items have digests of their own.
    kind: str
    shape: tuple[int, ...] = ()
    # It is linear in a tensor's elements. For a text, a flag or None it is a hash.
    value: float = 0.0
    # The sum of the elements' absolute values, and that sum for each row.
    magnitude: float = 0.0
    rows: Sequence[float] = ()
    # Whether all elements are whole numbers, as counts are.
    is_whole: bool = False


def by_key(logged: Sequence[Logged]) -> dict[object, Logged]:
    """A pass may log one name several times, so each key ends in the number of the call."""
    seen: Counter[object] = Counter()
    found: dict[object, Logged] = {}
    for entry in logged:
        seen[entry.key] += 1
        found[(*entry.key, seen[entry.key])] = entry
    return found


def of_result(result: Result) -> dict[str, object]:
    """Returns its values, in the containers that give them their paths."""
    logged = by_key(result.logged)
    loss = result.loss
    if loss is not None:
        loss = loss.sum()
    return {
        "loss": loss,
        "outputs": result.outputs,
        "logged": {key: entry.value for key, entry in logged.items() if isinstance(entry.value, Tensor)},
        "batch_size": {key: entry.batch_size for key, entry in logged.items()},
    }


def of_attributes(attributes: Attributes, also: Iterable[Key]) -> dict[str, dict[Key, Any]]:
    """Returns what a pass has set them to, and what it has added to those that are numbers.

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
            if isinstance(before, Tensor) and isinstance(value, Tensor):
                before = before.to(value.device)
            found["added"][key] = value - before
    return found


def _can_subtract(value: object) -> bool:
    if isinstance(value, Tensor):
        return is_plain(value) and value.dtype is not torch.bool
    return isinstance(value, int | float) and not isinstance(value, bool)


def digests(value: Any, path: Path = ()) -> Iterator[tuple[Path, Digest]]:
    """Yields one for each leaf, and one for each list or tuple, whose length may count the samples."""
    if is_numpy(value) and hasattr(value, "dtype") and value.dtype.kind in "biuf":
        value = torch.tensor(value.copy())
    elif is_numpy(value) and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bool | str | bytes | None):
        yield path, Digest("text", value=fingerprint(value) % 2**48)
    elif isinstance(value, numbers.Real):
        yield path, _of_number(value)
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


def _of_number(number: numbers.Real) -> Digest:
    kind = "float"
    if isinstance(number, numbers.Integral):
        kind = "integer"
    value = float(number)
    return Digest(kind, (), value, abs(value), (), value.is_integer())


def _of_tensor(values: Tensor) -> Digest:
    kind = "integer"
    if values.is_floating_point():
        kind = "float"
    flat = values.flatten()
    sample = flat[:: len(flat) // _LARGE + 1].cpu().double()
    value = float(sample @ torch.linspace(1, 0.5, len(sample), dtype=sample.dtype, device="cpu"))
    rows: list[float] = []
    if len(flat):
        matrix = flat.view(values.shape[:1].numel(), -1)
        # It takes a small share at a time, as the device may have no room for a second copy.
        at_once = max(_LARGE, len(flat) // 64)
        for block in matrix.split(max(1, at_once // matrix.shape[1])):
            sums = [each.float().abs().nan_to_num(0, 0, 0).sum(1) for each in block.split(at_once, 1)]
            rows += torch.stack(sums).sum(0).tolist()
    return Digest(kind, tuple(values.shape), value, sum(rows), rows, bool((sample == sample.round()).all()))


def name_of(path: Path, labels: Mapping[Path, str]) -> str:
    """Names a value for a message. `labels` has the names of the attributes."""
    kind, *rest = path
    if path[:2] in labels:
        return f"the attribute {labels[path[:2]]}"
    if kind == "logged":
        return f"the logged {rest[0][1]!r}"
    if kind == "batch_size":
        return f"the batch_size of {rest[0][1]!r}"
    if kind in ("sums", "extremes"):
        return f"what it adds to {rest[0][1]}"
    if kind == "lists":
        return f"what it appends to {rest[0]}"
    if path == LOSS:
        return "the loss"
    return "its output" + "".join(f"[{key!r}]" for key in rest)
