"""The remedy of splitting: runs a batch as several microbatches, of half the size that failed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from keepstep._distributed import Coordinator
from keepstep._errors import BatchError, OutOfMemoryError
from keepstep._step.batches import OWN_SPLIT, count_samples, is_list_of_samples, split_evenly
from keepstep._step.interface import NO_BATCH, Microbatch, Step
from keepstep._step.remedies import Remedy, Shortage


@dataclass
class Size:
    """`value` is the most samples in one pass, None for no limit. It is the same on all ranks."""

    can_shrink: bool
    grow_after: int | None
    value: int | None = None
    limit: int | None = None
    healthy_batches: int = 0
    has_grown: bool = False

    def shrink(self, value: int) -> None:
        if self.has_grown and self.grow_after:
            self.grow_after *= 2  # the earlier failure was no spike
        self.value, self.healthy_batches, self.has_grown = value, 0, False


class Splitting(Remedy):
    def __init__(self, options: Any = None, on_shrink: Callable[[Shortage, int], None] | None = None) -> None:
        """Without AutoMicrobatch's `options`, it cuts only to a size that the trainer has set."""
        self._split, self._weight = options and options.split, options and options.weight
        self.sizes: dict[str, Size] = defaultdict(lambda: Size(bool(options), options and options.grow_after))
        self._on_shrink, self._has_reported = on_shrink, False
        self._lists_are_samples: bool | None = None

    def begin(self, step: Step) -> bool:
        size = self.sizes[step.label]
        if step.microbatch_size:
            size.value, size.limit = step.microbatch_size, max(step.microbatch_size, size.limit or 0)
            size.can_shrink |= step.is_size_automatic
        return step.may_split and (size.can_shrink or size.value is not None)

    def propose(self, shortage: Shortage) -> int:
        error, step, batch, microbatch = shortage
        if not (size := self.sizes[step.label]).can_shrink:
            raise OutOfMemoryError(f"{error}\nAutoMicrobatch would split the batch and go on.")
        if batch is NO_BATCH:  # this rank runs nothing of its own, so there is nothing to make smaller
            raise OutOfMemoryError(f"Out of memory while standing in: {error}")
        try:
            samples = (microbatch and microbatch.samples) or self._count(step, batch)
        except BatchError as unsplittable:
            raise BatchError(f"Out of memory. {unsplittable}") from None
        if (samples := min(samples, size.value or samples)) <= 1:
            reason = "Out of memory at one sample, so the batch cannot be split any further"
            raise OutOfMemoryError(f"{reason}: {error}")
        return -(-samples // 2)

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        self.sizes[shortage.step.label].shrink(min(proposals))
        if self._on_shrink:
            self._on_shrink(shortage, min(proposals))

    def succeeded(self, step: Step, passes: int) -> None:
        size = self.sizes[step.label]
        size.healthy_batches += 1
        if size.grow_after and size.value and passes > 1 and size.healthy_batches >= size.grow_after:
            size.value = min(2 * size.value, size.limit or 2 * size.value)
            size.healthy_batches, size.has_grown = 0, True
        step.microbatch_size = step.microbatch_size and size.value

    def agree(self, coordinator: Coordinator) -> None:
        values = [value for (value,) in coordinator.exchange([self.sizes["eval"].value or 0])]
        self.sizes["eval"].value = min(filter(None, values), default=None)

    def microbatches(self, step: Step, given: list[Microbatch], ranks: Coordinator) -> list[Microbatch]:
        if (size := self.sizes[step.label].value) is None:
            return given
        batch, has_batch = given[0].batch, given[0].batch is not NO_BATCH
        own = self._cut_by_hand(step, batch, size) if has_batch and (self._split or step.split) else []
        count = self._count(step, batch) if has_batch and not own else 0
        wanted = [len(own) or max(1, -(-count // size)), step.rank_weight]
        needs, rank_weights = zip(*ranks.exchange(wanted), strict=True)
        passes, rank_share = max(needs), step.rank_weight * ranks.size / (sum(rank_weights) or 1)
        if not has_batch:
            return [given[0]] * int(passes)
        pieces = [(piece, self._count(step, piece)) for piece in own]
        pieces = pieces or self._cut_evenly(step, batch, count, min(count, passes))
        shares = zip(pieces, _shares(pieces, self._weight or step.weight), strict=True)
        found = [Microbatch(piece, share, samples, share * rank_share) for (piece, samples), share in shares]
        smallest = min((each for each in found if each.share), key=lambda each: each.samples)
        # A microbatch with no weight has a loss of 0/0, and no factor takes the NaN out of its gradient.
        found = [each for each in found if each.share or not step.is_training]
        return [*[smallest._replace(counts=False)] * (passes - len(found)), *found]

    def _count(self, step: Step, batch: Any) -> int:
        if step.count_samples and not self._split:
            return int(step.count_samples(batch))
        if self._split or step.split:
            return len(self._cut_by_hand(step, batch, 1))
        return len(batch) if self._is_list_of_samples(step, batch) else count_samples(batch)

    def _cut_by_hand(self, step: Step, batch: Any, size: int) -> Sequence[Any]:
        split: Any = self._split or step.split
        if not isinstance(pieces := split(batch, size), Sequence) or not pieces:
            raise BatchError(f"split(batch, size) must return a list of batches, not {pieces!r:.60}.")
        return pieces

    def _cut_evenly(self, step: Step, batch: Any, count: int, passes: int) -> list[tuple[Any, int]]:
        if passes <= 1:
            return [(batch, count)]
        if not self._is_list_of_samples(step, batch):
            return split_evenly(batch, count, passes)
        return [([batch[i] for i in rows], n) for rows, n in split_evenly([*range(count)], count, passes)]

    def _is_list_of_samples(self, step: Step, batch: Any) -> bool:
        if type(batch) is not list:
            return False
        answer = is_list_of_samples(batch, step.loader_batch_size, self._lists_are_samples)
        if answer is None:
            doubt = f"it may be {len(batch)} samples or {len(batch)} fields"
            raise BatchError(f"Cannot split batch: {doubt}. Make it a tuple if it holds fields. {OWN_SPLIT}")
        self._lists_are_samples = answer
        return answer

    def metrics(self, retries: int) -> dict[str, int]:
        self._has_reported |= bool(retries) or any(size.value != size.limit for size in self.sizes.values())
        sizes = self.sizes.items() if self._has_reported else ()
        return {f"{label}_microbatch_size": size.value or 0 for label, size in sizes}

    def summary(self) -> str:
        found = ", ".join(f"{size.value} for {label}" for label, size in self.sizes.items() if size.value)
        return found and f"Microbatch size: {found}."


def _shares(pieces: Sequence[tuple[Any, int]], weight: Any) -> list[float]:
    if len(pieces) == 1:
        return [1.0]
    weights: list[Any] = [weight(piece) for piece, _ in pieces] if weight else []
    if weights and all(isinstance(each, torch.Tensor) for each in weights):
        weights = torch.stack([each.reshape(()) for each in weights]).tolist()  # one sync for all
    if not all(0 <= each < float("inf") for each in weights):
        raise BatchError(f"weight(batch) must return a finite number that is not negative: {weights}.")
    weights = weights if any(weights) else [samples for _, samples in pieces]
    return [float(each / sum(weights)) for each in weights]
