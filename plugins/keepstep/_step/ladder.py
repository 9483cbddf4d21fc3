"""The remedies in their order: which one answers a failure, and when to try with less again."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from keepstep._distributed import Coordinator, as_final, is_out_of_memory
from keepstep._errors import BatchError, OutOfMemoryError
from keepstep._step.interface import Step
from keepstep._step.remedies import Refusal, Remedy, Shortage

_FIRST_WAIT, _LONGEST_WAIT = 10, 2560  # healthy batches


class _UnsplittableError(OutOfMemoryError, BatchError):
    """An `except BatchError` catches the end of a job whose batch could not be cut."""


_UnsplittableError.__name__ = OutOfMemoryError.__name__


@dataclass
class Pace:
    """When to ease. A wait that grows after each failed try keeps the share of lost attempts small."""

    wait: int
    healthy: int = 0  # batches since the last failure
    due: int = 0  # the value of `healthy` from which to ease
    has_eased: bool = False


class Ladder:
    def __init__(self, remedies: Sequence[Remedy], options: Any = None) -> None:
        """`options` are AutoMicrobatch's, if it is on."""
        self.remedies, self._is_on, self._grow_after = remedies, bool(options), options and options.grow_after
        self.paces: dict[str, Pace] = defaultdict(lambda: Pace(self._grow_after or _FIRST_WAIT))

    def begin(self, step: Step) -> list[Remedy]:
        return [remedy for remedy in self.remedies if remedy.begin(step)] if step.may_split else []

    def choose(
        self, remedies: Sequence[Remedy], shortage: Shortage, ranks: Coordinator
    ) -> tuple[Remedy, list[int]] | None:
        """The first remedy that no rank refuses, with the proposals. None if no rank ran out. Collective."""
        error, refusals = shortage.error, list[Refusal]()
        for remedy in remedies:
            try:
                proposal = remedy.propose(shortage) if error else 0
            except Refusal as refusal:
                proposal, refusals = -1, [*refusals, refusal]
            proposals = [number for (number,) in ranks.exchange([proposal]) if number]
            if min(proposals, default=0) >= 0:
                return (remedy, proposals) if proposals else None
        lines = [line for own in ranks.gather(list(map(str, refusals))) for line in own if line]
        if error is None:  # it hears of a peer's error as of any other
            return None
        if not is_out_of_memory(error, certainly=True):
            raise as_final(error)
        if not self._is_on:
            raise OutOfMemoryError(f"{error}\nAutoMicrobatch would recover from it.") from error
        is_uncut = any(isinstance(refusal.__cause__, BatchError) for refusal in refusals)
        told = "Out of memory, and no exact remedy is left. " + "\n  ".join(dict.fromkeys(lines))
        raise (_UnsplittableError if is_uncut else OutOfMemoryError)(f"{told}\n{error}") from error

    def failed(self, step: Step) -> None:
        pace = self.paces[step.label]
        if pace.has_eased and self._grow_after:
            pace.wait *= 2
        elif pace.has_eased:
            is_spike = pace.healthy > 2 * pace.wait + 4 * _FIRST_WAIT
            pace.wait = _FIRST_WAIT if is_spike else min(4 * pace.wait, _LONGEST_WAIT)
        pace.healthy, pace.due, pace.has_eased = 0, 0, False

    def succeeded(self, remedies: Sequence[Remedy], step: Step, passes: int) -> None:
        """Eases the last remedy that is in use, if that is due."""
        pace = self.paces[step.label]
        pace.healthy += 1
        if pace.healthy >= (pace.due or pace.wait) and any(r.ease(step, passes) for r in reversed(remedies)):
            pace.due, pace.has_eased = pace.healthy + (pace.wait if self._grow_after else 1), True
        for remedy in remedies:
            remedy.end(step)

    def agree(self, coordinator: Coordinator) -> None:
        """Before an evaluation, evens out what the ranks have learnt in one that they ran alone."""
        own = self.paces["eval"]
        rows = coordinator.exchange([own.wait, own.healthy, own.due, own.has_eased])
        wait, healthy, due, has_eased = max(rows, key=lambda row: (row[0], -row[1], row[2:]))
        self.paces["eval"] = Pace(wait, healthy, due, bool(has_eased))
        for remedy in self.remedies:
            remedy.agree(coordinator)


class Retrying(Remedy):
    """Runs a batch once more as it was. The failed attempt is freed, which cures fragmentation."""

    def __init__(self) -> None:
        self._retried: WeakSet[Step] = WeakSet()

    def begin(self, step: Step) -> bool:
        return not step.is_training  # in training, every remedy before it has been a retry too

    def propose(self, shortage: Shortage) -> int:
        if shortage.step in self._retried:
            raise Refusal("A retry with an empty cache failed too.")
        return 1

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        self._retried.add(shortage.step)
