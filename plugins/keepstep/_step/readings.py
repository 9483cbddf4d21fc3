"""The numbers that a probe has returned, logged and counted, each under its path."""

import numbers
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._step.batches import fields, is_numpy
from keepstep._step.interface import Logged, Result
from keepstep._tensors import is_plain

Path = tuple[Any, ...]
LOSS: Path = ("loss",)
_LARGE = 2**16  # elements
_ITEMS = 32  # of a list. A longer one has an item for each sample.


class Digest(NamedTuple):
    length: int | None  # of a tensor or a list. None for a single number.
    value: float = 0.0  # linear in a tensor's elements
    magnitude: float = 0.0  # the sum of their absolute values
    is_float: bool = False
    is_number: bool = True  # False for a list, whose items have digests of their own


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
        "logged": {k: e.value for k, e in logged},
        "batch_size": {k: e.batch_size for k, e in logged},
    }


def digests(value: Any, path: Path = ()) -> Iterator[tuple[Path, Digest]]:
    if is_numpy(value) and getattr(value, "ndim", None) and value.dtype.kind in "iuf":
        value = torch.tensor(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        yield path, Digest(None, float(value), abs(float(value)), not isinstance(value, numbers.Integral))
    elif isinstance(value, Tensor):
        if is_plain(value := value.detach()) and value.dtype is not torch.bool and not value.is_complex():
            yield path, _of_tensor(value)
    else:
        if type(value) in (list, tuple):
            yield path, Digest(len(value), is_number=False)
            value = value[:_ITEMS]
        for key, item in (fields(value) or {}).items():
            yield from digests(item, (*path, key))


def _of_tensor(values: Tensor) -> Digest:
    length, is_float, flat = (
        len(values) if values.ndim else None,
        values.is_floating_point(),
        values.flatten(),
    )
    magnitude = sum(
        float(chunk.abs().sum(dtype=torch.float32 if is_float else None)) for chunk in flat.split(_LARGE)
    )
    sample = flat[:: len(flat) // _LARGE + 1].cpu().double()
    return Digest(
        length,
        float(sample @ torch.linspace(1, 0.5, len(sample), dtype=sample.dtype, device="cpu")),
        magnitude,
        is_float,
    )


def name_of(path: Path) -> str:
    kind, *rest = path
    if kind in ("logged", "batch_size"):
        return f"the logged {rest[0][1]!r}" if kind == "logged" else f"the batch_size of {rest[0][1]!r}"
    if kind in ("sums", "extremes"):
        return f"what it adds to {rest[0][1]}"
    if kind == "lists":
        return f"what it appends to {rest[0]}"
    return "the loss" if path == LOSS else "its output" + "".join(f"[{key!r}]" for key in rest)
