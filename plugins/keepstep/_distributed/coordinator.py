"""What the guards can ask of all ranks together: votes, and attempts that finish on all ranks or on none.

The class in here serves a job of one process. `GroupCoordinator` does the same across a process group.
"""

import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from keepstep._distributed.failures import is_out_of_memory, release_frames
from keepstep._distributed.signals import HeldSignals
from keepstep._distributed.votes import DeferredVote, VoteResult
from keepstep._frames import runs_a_step

T = TypeVar("T")


class InvalidAttempt(Exception):
    """The failure of an attempt whose result would be wrong, although no rank has run out of memory.

    Whoever raises it has first noted what the next attempt must do differently. All ranks then start over.
    """


class FailedAttempt(NamedTuple):
    """Why an attempt was abandoned. If `fatal` is None, the ranks can make another."""

    fatal: BaseException | None  # This error is set on all ranks or on none, and is for the caller to raise.
    out_of_memory: BaseException | None  # This error is set on those ranks that ran out of memory themselves.

    @classmethod
    def of(cls, own_error: BaseException | None, fatal: BaseException | None) -> "FailedAttempt":
        """If the attempt can be made again, it also frees the tensors that the error's traceback holds."""
        if fatal is None:
            release_frames(own_error)
        if is_out_of_memory(own_error):
            return cls(fatal, own_error)
        return cls(fatal, None)


def is_fatal(error: BaseException | None) -> bool:
    """Whether there is an error that another attempt would not cure."""
    return error is not None and not is_out_of_memory(error) and not isinstance(error, InvalidAttempt)


def release_nothing() -> None:
    """The `release` of an attempt that leaves nothing to free."""


class Coordinator:
    """The ranks of a job.

    Every method is collective: the main threads of all ranks must call it at the same point of the program.
    None of them waits for a device, unless an attempt fails.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.rank = 0
        self.size = 1
        self.signals = HeldSignals()
        # Overlapping sessions share a coordinator, so the next two count the loops that ask for them.
        # With the first, each collective of an attempt waits for a vote, so that no rank issues one alone.
        self.votes_before_collectives = 0
        # With the second, every step runs in an attempt, so any other forward pass is outside a step.
        self.runs_all_steps = 0
        # The body of an attempt sets this if its own last vote is to close the attempt, which saves a vote.
        # Nothing may fail after that.
        self.is_committed = False
        # This runs before each collective of an attempt, with the operator's name and a number. If it holds a
        # vote, it returns the sum of the ranks' numbers.
        self.on_collective: Callable[[str, int], int | None] | None = None

    @contextmanager
    def voting_before_collectives(self) -> Iterator[None]:
        self.votes_before_collectives += 1
        try:
            yield
        finally:
            self.votes_before_collectives -= 1

    @contextmanager
    def running_all_steps(self) -> Iterator[None]:
        self.runs_all_steps += 1
        try:
            yield
        finally:
            self.runs_all_steps -= 1

    def vote(
        self, value: Hashable, sums: Sequence[int] = (), mask: int = 0, kind: Hashable = None
    ) -> VoteResult:
        """Gives every rank the `value` of each, their `sums` added up, and their `mask`s combined.

        `kind` says what the vote is about. If the ranks differ in it, they have taken different paths, and
        all raise HangError. With equal values, the cost grows with the logarithm of the number of ranks.
        """
        return VoteResult([(value, 1)], sums, mask, mask)

    def send_along(self, value: Hashable) -> DeferredVote:
        """Sends a value with the next vote, at no exchange of its own. Call it outside an attempt."""
        deferred = DeferredVote(value)
        deferred.heard = self.vote(value)
        return deferred

    def exchange(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """Gives every rank the numbers of each, in one vote. All must pass equally many."""
        return self.vote(tuple(numbers), kind=len(numbers)).of_each_rank()

    def distinct(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """Does what `exchange` does, but lists equal rows of numbers only once."""
        return list(self.vote(tuple(numbers), kind=len(numbers)).firsts())

    def any(self, flag: bool) -> bool:
        """Tells every rank, in one vote, whether `flag` is true on at least one."""
        return (True,) in self.distinct([bool(flag)])

    def share(self, value: object, source: int) -> Any:
        """Gives every rank the picklable value of rank `source`, in one vote. The others' are ignored."""
        return value

    def gather(self, value: T) -> list[T]:
        """Gives every rank the small, picklable value of each, in one vote. Equal values may be aliased."""
        values = []
        for data, count in self.vote(pickle.dumps(value), kind="gather").runs:
            values += [pickle.loads(data)] * count
        return values

    def end_together(self) -> None:
        """Ranks call it at the end of a loop. If some are still in the loop, all raise HangError."""

    @runs_a_step
    def attempt(
        self, body: Callable[[], None], release: Callable[[], object] = release_nothing
    ) -> FailedAttempt | None:
        """Runs `body`, which must not update weights. Returns None on all ranks if it has finished on all.

        If it raises on any rank, it is unwound on the others too, and all get a FailedAttempt with no
        collective left in flight. `release` frees what the failed body holds, if dummy collectives need room.
        """
        try:
            body()
        except Exception as error:
            if is_fatal(error):
                return FailedAttempt.of(error, fatal=error)
            return FailedAttempt.of(error, fatal=None)
        return None
