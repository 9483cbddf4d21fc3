"""The microbatch size of one loop, and how a batch is cut to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from keepstep._errors import BatchError
from keepstep._step import splitting
from keepstep._step.fields import OWN_SPLIT

Split = Callable[[Any, int], Sequence[Any]]
Weight = Callable[[Any], Any]


class Microbatch(NamedTuple):
    batch: Any
    share: float  # of the batch's weight
    samples: int  # 0 if the batch was not counted
    counts: bool = True  # False for a repeat that only keeps this rank in step with the others


@dataclass
class Size:
    """`value` is the most samples in one pass, None for no limit. It is the same on all ranks."""

    value: int | None = None
    can_shrink: bool = True
    grow_after: int | None = None
    limit: int | None = None
    _healthy: int = field(default=0, init=False)
    _has_grown: bool = field(default=False, init=False)

    @property
    def may_split(self) -> bool:
        return self.can_shrink or self.value is not None

    def shrink(self, value: int) -> None:
        if self._has_grown and self.grow_after:
            self.grow_after *= 2  # it was no spike
        self.value, self._healthy, self._has_grown = value, 0, False

    def succeeded(self, passes: int) -> None:
        self._healthy += 1
        if self.grow_after and self.value and passes > 1 and self._healthy >= self.grow_after:
            self.value = min(2 * self.value, self.limit or 2 * self.value)
            self._healthy, self._has_grown = 0, True


@dataclass
class Splitter:
    split: Split | None = None
    weight: Weight | None = None
    count: Callable[[Any], Any] | None = None  # saves asking `split` for parts of one sample
    loader_size: int | None = None  # the loader's batch size, which tells samples from fields
    _lists_are_samples: bool | None = None

    def _unambiguous(self, batch: Any) -> Any:
        if type(batch) is not list:
            return batch
        answer = splitting.is_list_of_samples(batch, self.loader_size, self._lists_are_samples)
        if answer is None:
            raise BatchError(
                f"Cannot split batch: it may be {len(batch)} samples or {len(batch)} fields. "
                f"Make it a tuple if it holds fields. {OWN_SPLIT}"
            )
        self._lists_are_samples = answer
        return list(range(len(batch))) if answer else batch

    def _evenly(self, batch: Any, count: int, parts: int) -> list[tuple[Any, int]]:
        readable = self._unambiguous(batch)
        pieces = splitting.split(readable, count, parts)
        return pieces if readable is batch else [([batch[i] for i in rows], n) for rows, n in pieces]

    def samples(self, batch: Any) -> int:
        if self.count:
            return int(self.count(batch))
        return (
            len(self._custom(batch, 1)) if self.split else splitting.count_samples(self._unambiguous(batch))
        )

    def cut(self, batch: Any, size: int, agree: Callable[[int], int]) -> list[Microbatch]:
        """`agree` takes the number of passes that this rank needs, and returns the number that all make."""
        if self.split:
            pieces = [(piece, self.samples(piece)) for piece in self._custom(batch, size)]
            passes = agree(len(pieces))
        else:
            count = self.samples(batch)
            passes = agree(max(1, -(-count // size)))
            pieces = (
                self._evenly(batch, count, min(count, passes)) if count > 1 < passes else [(batch, count)]
            )
        shares = self._shares(pieces)
        parts = [
            Microbatch(piece, share, samples) for (piece, samples), share in zip(pieces, shares, strict=True)
        ]
        return [_repeat(parts)] * (passes - len(parts)) + parts

    def _custom(self, batch: Any, size: int) -> Sequence[Any]:
        pieces = self.split(batch, size) if self.split else None
        if not isinstance(pieces, Sequence) or not pieces:
            raise BatchError(f"split(batch, size) must return a list of batches, not {pieces!r:.60}.")
        return pieces

    def _shares(self, pieces: Sequence[tuple[Any, int]]) -> list[float]:
        if len(pieces) == 1:
            return [1.0]
        weights: list[Any] = [self.weight(piece) for piece, _ in pieces] if self.weight else []
        if weights and all(isinstance(weight, torch.Tensor) for weight in weights):
            weights = torch.stack([weight.reshape(()) for weight in weights]).tolist()  # one sync for all
        if not all(0 <= weight < float("inf") for weight in weights):
            raise BatchError(f"weight(batch) must return a finite number that is not negative: {weights}.")
        weights = weights if any(weights) else [samples for _, samples in pieces]
        return [float(weight / sum(weights)) for weight in weights]


def _repeat(parts: Sequence[Microbatch]) -> Microbatch:
    smallest = min((part for part in parts if part.share), key=lambda part: part.samples)
    return smallest._replace(share=0.0, counts=False)


def trainable(parts: Sequence[Microbatch]) -> list[Microbatch]:
    """A part with no weight has a loss of 0/0, and no factor takes the NaN out of its gradient."""
    real = [part for part in parts if part.share]
    return [_repeat(real)] * (len(parts) - len(real)) + real
