"""The remedies in their order: which one answers a failure, and when to try with less again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from keepstep._distributed import Coordinator, as_final, is_out_of_memory
from keepstep._errors import BatchError, OutOfMemoryError
from keepstep._remedies.base import Refusal, Remedy, Shortage
from keepstep._report import say
from keepstep._step.interface import Step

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
    calm: int = _FIRST_WAIT  # batches since the last failure or easing, up to this number
    eased: Remedy | None = None  # by the latest easing, if no failure has followed


class Retrying(Remedy):
    """Runs a batch once more as it was. The failed attempt is freed, which cures fragmentation."""

    def propose(self, shortage: Shortage) -> int:
        if not shortage.is_first:  # Any other remedy has been such a retry too.
            raise Refusal("A retry with an empty cache failed too.")
        return 1

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        say(f"{shortage.headline} Redoing the batch with an empty cache.")


class Ladder:
    def __init__(self, remedies: Sequence[Remedy], options: Any = None) -> None:
        """`options` are AutoMicrobatch's, if it is on."""
        self.remedies = remedies
        self.is_on = bool(options)
        self.accepts_inexact = bool(options and options.allow_inexact_split)
        # Whether the latest failure has come from an allocator, and not from a test. None before the first.
        self.is_shortage_real: bool | None = None
        self._grow_after = options and options.grow_after
        self.paces: dict[str, Pace] = defaultdict(lambda: Pace(self._grow_after or _FIRST_WAIT))

    def begin(self, step: Step) -> list[Remedy]:
        return [remedy for remedy in self.remedies if remedy.begin(step)] if step.may_split else []

    def _in_order(self, remedies: Sequence[Remedy], step: Step) -> list[Remedy]:
        pace = self.paces[step.label]

        def place(remedy: Remedy) -> int:
            is_recent = pace.calm < _FIRST_WAIT
            if remedy.goes_first(step) or (is_recent and remedy is pace.eased):
                return 0
            # What fails again so soon is no accident, and a retry of every batch would halve the speed.
            if is_recent and isinstance(remedy, Retrying):
                return 2
            return 1

        return sorted(remedies, key=place)

    def choose(
        self, remedies: Sequence[Remedy], shortage: Shortage, ranks: Coordinator, describe: Callable[[], str]
    ) -> tuple[Remedy, list[int]] | None:
        """The first remedy that no rank refuses, with the proposals. None if no rank ran out. Collective."""
        error = shortage.error
        refusals: list[Refusal] = []
        for remedy in self._in_order(remedies, shortage.step):
            try:
                proposal = remedy.propose(shortage) if error else 0
            except Refusal as refusal:
                proposal = -1
                refusals.insert(0 if isinstance(remedy, Retrying) else len(refusals), refusal)
            proposals = [number for (number,) in ranks.exchange([proposal]) if number]
            if min(proposals, default=0) >= 0:
                return (remedy, proposals) if proposals else None
        lines = [line for own in ranks.gather(list(map(str, refusals))) for line in own if line]
        if error is None:  # it hears of a peer's error as of any other
            return None
        if not is_out_of_memory(error, certainly=True):
            raise as_final(error)
        if not self.is_on:
            raise OutOfMemoryError(f"{error}\nAutoMicrobatch would recover from it.") from error
        is_uncut = any(isinstance(refusal.__cause__, BatchError) for refusal in refusals)
        tried = "".join(f"\n  {line}" for line in dict.fromkeys(lines))
        told = f"{describe()}\nWhat was tried:{tried}\n{error}"
        raise (_UnsplittableError if is_uncut else OutOfMemoryError)(told) from error

    def failed(self, step: Step) -> None:
        pace = self.paces[step.label]
        if pace.has_eased and self._grow_after:
            pace.wait *= 2
        elif pace.has_eased:
            is_spike = pace.healthy > 2 * pace.wait + 4 * _FIRST_WAIT
            pace.wait = _FIRST_WAIT if is_spike else min(4 * pace.wait, _LONGEST_WAIT)
        self.paces[step.label] = Pace(pace.wait, calm=0)

    def succeeded(self, remedies: Sequence[Remedy], step: Step, passes: int) -> None:
        """Eases the last remedy that is in use, if that is due."""
        pace = self.paces[step.label]
        pace.healthy += 1
        pace.calm = min(pace.calm + 1, _FIRST_WAIT)
        if pace.healthy >= (pace.due or pace.wait):
            self._ease(remedies, step, passes)
        for remedy in remedies:
            remedy.end(step)

    def _ease(self, remedies: Sequence[Remedy], step: Step, passes: int) -> None:
        pace = self.paces[step.label]
        in_order = sorted(remedies, key=lambda each: not each.goes_first(step))
        for remedy in reversed(in_order):
            if remedy.ease(step, passes):
                pace.due = pace.healthy + (pace.wait if self._grow_after else 1)
                pace.has_eased = True
                pace.calm = 0
                pace.eased = remedy
                return

    def agree(self, coordinator: Coordinator) -> None:
        """Before an evaluation, evens out what the ranks have learnt in one that they ran alone."""
        own = self.paces["eval"]
        rows = coordinator.exchange([own.wait, own.healthy, own.due, own.has_eased])
        wait, healthy, due, has_eased = max(rows, key=lambda row: (row[0], -row[1], row[2:]))
        self.paces["eval"] = Pace(wait, healthy, due, bool(has_eased))
        for remedy in self.remedies:
            remedy.agree(coordinator)
