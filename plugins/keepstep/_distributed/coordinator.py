"""The step protocol: what the guards ask of all ranks together."""

import pickle
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.dummies import Dummies
from keepstep._distributed.c10d.log import CollectiveLog
from keepstep._distributed.failures import Failure, is_lost_peer, is_out_of_memory, is_timeout, release_frames
from keepstep._distributed.log.ledger import Call
from keepstep._distributed.log.mismatches import DEADLOCK, GARBAGE, mismatch_report, sizes_report
from keepstep._distributed.recovery.abandoning import Abandoned, Abandonment, Undrainable
from keepstep._distributed.recovery.abort import Phase, Stop, Stopped
from keepstep._distributed.signals import HeldSignals
from keepstep._distributed.transport.linking import job_name, link_ranks
from keepstep._distributed.transport.mailbox import Mailbox
from keepstep._distributed.transport.tree import Cancelled, Tree
from keepstep._distributed.votes import Ballot, Rider, Tally, merge
from keepstep._errors import HangError, OutOfMemoryError
from keepstep._frames import Line, calling_line, is_blocking_on_own_tensors, is_in_forward
from keepstep._report import rank_table

T = TypeVar("T")

_SAME_LOOPS = "Every rank must run the same loops for the same number of steps."


class Redo(Exception):
    """Raise it in an attempt to have all ranks start over."""


class _Purpose(NamedTuple):
    doing: str
    advice: str


class FailedAttempt(NamedTuple):
    """Why an attempt was abandoned."""

    fatal: BaseException | None  # set on all ranks or on none
    out_of_memory: BaseException | None  # this rank's own error


def _is_fatal(error: BaseException | None) -> bool:
    return error is not None and not (is_out_of_memory(error) or isinstance(error, Redo))


class Coordinator:
    """The ranks of a job. This base class serves a job of one process."""

    rank, size = 0, 1
    votes_before_collectives = False
    runs_all_steps = False  # in attempts, so that any other forward pass is outside a step
    is_committed = False  # set it to let the last exchange close the attempt. Nothing may fail after that.
    # Before each collective of an attempt. Takes its operator's name and a number, and if it holds a vote,
    # returns the sum of the ranks' numbers.
    on_collective: Callable[[str, int], int | None] | None = None
    note = ""  # what the main thread is doing, where its stack does not tell

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.signals = HeldSignals()

    def vote(self, value: Hashable, sums: Sequence[int] = (), mask: int = 0, kind: Hashable = None) -> Tally:
        """Collective, on the host: all ranks call it at the same point, with the same `kind`.

        Its cost grows with the logarithm of the number of ranks, as long as they give the same `value`.
        """
        return Tally([(value, 1)], sums, mask, mask)

    def send_along(self, value: Hashable) -> Rider:
        """Costs no exchange. All ranks call it at the same point, outside an attempt."""
        rider = Rider(value)
        rider.heard = self.vote(value)
        return rider

    def exchange(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """Each rank's numbers, of which all pass equally many. One vote."""
        return self.vote(tuple(numbers), kind=len(numbers)).of_each_rank()

    def distinct(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """Like `exchange`, but lists equal numbers once."""
        return list(self.vote(tuple(numbers), kind=len(numbers)).firsts())

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on at least one rank. It costs one vote."""
        return (True,) in self.distinct([bool(flag)])

    def share(self, value: Any, source: int) -> Any:
        """One rank's picklable value. One vote."""
        return value

    def gather(self, value: Any) -> list[Any]:
        """Each rank's picklable value, which must be small. Ranks with equal ones share a copy. One vote."""
        tally = self.vote(pickle.dumps(value), kind="gather")
        return tally._replace(runs=[(pickle.loads(data), ranks) for data, ranks in tally.runs]).of_each_rank()

    def end_together(self) -> None:
        """Raises on all ranks unless all have come to the end of the run. Collective."""

    def attempt(self, body: Callable[[], None], release: Callable[[], Any] = bool) -> FailedAttempt | None:
        """Runs `body`, which must not update weights. None if it finished on all ranks. Collective.

        `release` frees what a failed `body` has left, as far as collectives in flight allow.
        """
        try:
            body()
        except Exception as error:
            return self._failed_attempt(error, error if _is_fatal(error) else None)
        return None

    def _failed_attempt(self, own: BaseException | None, fatal: BaseException | None) -> FailedAttempt:
        if fatal is None:
            release_frames(own)
        return FailedAttempt(fatal, own if is_out_of_memory(own) else None)


class GroupCoordinator(Coordinator):
    """All ranks of the default process group."""

    def __init__(self, device: torch.device, log: CollectiveLog, mailbox: Mailbox, tree: Tree) -> None:
        super().__init__(device)
        self.rank, self.size, self.log, self.mailbox, self.tree = tree.rank, tree.world, log, mailbox, tree
        self.cleanup = ExitStack()
        # Words the error of ranks that disagree in a vote. Takes the end of its headline. Collective.
        self.explain: Callable[[str], str] | None = None
        self.stop = Stop(log, mailbox, tree)
        self._outer_error: BaseException | None = None
        self._riders: list[Rider] = []
        self._is_attempting, log.before = False, self._before_collective
        seconds = groups.default_timeout().total_seconds()
        self._abandonment = Abandonment(log, mailbox, tree, seconds, lambda: self.stop.cause or tree.gone())

    def vote(self, value: Hashable, sums: Sequence[int] = (), mask: int = 0, kind: Hashable = None) -> Tally:
        held, riders = {self.signals.counts}, [[(rider.value, 1)] for rider in self._riders]
        own: Ballot = {kind}, held, self.log.checksum(), riders, [(value, 1)], sums, mask, mask
        kinds, signals, checksum, riders, *tally = self.all_reduce(own, merge)
        self.signals.hear(signals)
        if not checksum:
            self.log.mark_verified()
        elif message := mismatch_report(self.log, self.all_reduce):
            self._abort(HangError(self.explain(GARBAGE) if self.explain else message))
        if len(kinds) > 1:
            raise self._disagreement(kind, kinds)
        for runs in riders:
            self._riders.pop(0).heard = Tally(runs, (), 0, 0)
        return Tally._make(tally)

    def send_along(self, value: Hashable) -> Rider:
        self._riders.append(rider := Rider(value))
        return rider

    def all_reduce(self, value: T, merge: Callable[[T, T], T]) -> T:
        """Only right after a vote, which shows that all ranks have come to the same point. Collective."""
        self.log.note(self.log.vote)
        try:
            return self.tree.all_reduce(value, merge)
        except Cancelled as cancelled:
            self.log.take_back()
            raise (Stopped if cancelled.is_final else Abandoned) from None
        except RuntimeError as error:
            # A timeout has closed a link, by which a neighbour knows that this rank is alive.
            if is_timeout(error) and not (self.stop.cause or self.stop.phase is Phase.FINISHED):
                self.stop.abort_all(Failure.of(error, self.rank))
            raise

    def _abort(self, error: Exception) -> NoReturn:
        """Devices may be stuck in collectives, so the groups cannot be kept."""
        self.stop.abort_all(Failure.of(error), interrupts=False)
        raise error

    def agree(self, doing: str, advice: str) -> None:
        """Raises on all ranks unless all are `doing` the same. One vote."""
        self.vote(None, kind=_Purpose(doing, advice))

    def end_together(self) -> None:
        self.agree("ending the run", _SAME_LOOPS)

    def _disagreement(self, own: Hashable, kinds: set[Any]) -> HangError:
        purposes = sorted(kind for kind in kinds if isinstance(kind, _Purpose))
        has_one_cause = len(purposes) == len(kinds) and len({each.advice for each in purposes}) == 1
        if self.explain and not has_one_cause:
            return HangError(self.explain(DEADLOCK))
        doing = own.doing if isinstance(own, _Purpose) else f"in a step, from {calling_line()}"
        table = rank_table(dict(enumerate(self.gather(doing))))
        advice = purposes[0].advice if has_one_cause else _SAME_LOOPS
        return HangError(f"Ranks disagree on what comes next.\n{table}\n{advice}")

    def share(self, value: Any, source: int) -> Any:
        runs = self.vote(pickle.dumps(value) if source == self.rank else b"", kind="share").runs
        return pickle.loads(max(data for data, _ in runs))

    def attempt(self, body: Callable[[], None], release: Callable[[], Any] = bool) -> FailedAttempt | None:
        self.is_committed, self._outer_error = False, sys.exc_info()[1]
        self._abandonment.begin_attempt()
        self._is_attempting = True
        try:
            body()
            if not self.is_committed:
                self.vote(None, kind="closing")
            return None
        except Exception as error:
            is_too_late = self.is_committed or self.log.is_skewed or self.stop.cause
            if is_too_late or isinstance(error, Stopped) or is_lost_peer(error):
                raise
            # Once frozen, any other error may be the effect of a peer's zeros.
            is_own = is_out_of_memory(error) or not (
                self._abandonment.is_frozen or isinstance(error, Abandoned)
            )
            own = error if is_own else None
            if not _is_fatal(own):
                release_frames(error)
        finally:
            self._is_attempting = False
        if own is None or not _is_fatal(own):
            return self._abandon(own, release)
        # Whatever goes wrong from here on says less than this error does.
        with suppress(Exception), self.stop.unless_told_in_time(own):
            return self._abandon(own, release)
        raise own

    def _abandon(self, own: Exception | None, release: Callable[[], Any]) -> FailedAttempt:
        try:
            self._abandonment.drain(Dummies(self.device, release))
        except Cancelled:
            raise Stopped from None
        except Undrainable as obstacle:
            if own is None:  # the rank that has failed knows more
                self.mailbox.wait(lambda: self.stop.cause, 2)
            if _is_fatal(own):
                raise
            self._abort(OutOfMemoryError(f"Cannot redo the step: {obstacle}\n{own or ''}"))
        failed = self.vote(_is_fatal(own), kind="abandoning").firsts().get(True)
        if failed is None:
            return self._failed_attempt(own, None)
        mine = Failure.of(own, self.rank) if own and _is_fatal(own) else None
        first: Failure = self.share(mine, failed)
        return self._failed_attempt(own, mine.exception(own) if mine else first.exception())

    def _before_collective(self, call: Call, line: Line | None) -> None:
        """Compares sizes, since gloo kills a process that is sent more than it expects, with no exception."""
        is_own = line is not None and call.is_sized_by_all and is_blocking_on_own_tensors()
        number = call.digest if is_own else 0
        total = self._meet_in_attempt(call.collective.operator, number) if self._is_attempting else None
        is_stray = self.runs_all_steps and not (self._is_attempting or line) and call.is_sized_by_all
        if total is None and (is_own or is_stray) and not groups.any_is_asynchronous():
            if is_own:
                (total,) = self.vote(None, [number], kind="sizes").sums
            elif is_in_forward():
                self.vote(None, kind=("forward", call.digest))
        if is_own and total not in (None, number * self.size):
            raise HangError(sizes_report(self.gather((call.signature, str(line)))))

    def _meet_in_attempt(self, operator: str, number: int) -> int | None:
        # A `finally` clause on the way out of a failure would issue what no peer expects.
        error = sys.exc_info()[1]
        if error is not None and error is not self._outer_error and is_out_of_memory(error):
            raise error
        total = self.on_collective(operator, number) if self.on_collective else None
        if self.votes_before_collectives:
            (total,) = self.vote(None, [number], kind="collective").sums
        return total


@dataclass
class _Connection:
    coordinator: Coordinator
    stack: ExitStack
    users: int = 0


_open: list[_Connection] = []


@contextmanager
def connect(device: torch.device, world: int) -> Iterator[Coordinator]:
    """An exception that leaves the block on one rank leaves it on all. Collective.

    Only one log can observe a process, so overlapping sessions share a coordinator. An error ends it.
    """
    if world == 1:
        yield Coordinator(device)
        return
    if not _open:
        stack = ExitStack()
        _open.append(_Connection(stack.enter_context(_connected(device)), stack))
        stack.callback(_open.clear)
    shared = _open[0]
    shared.users += 1
    with ExitStack() as closing:
        closing.push(shared.stack)
        yield shared.coordinator
        shared.users -= 1
        if shared.users:
            closing.pop_all()


@contextmanager
def _connected(device: torch.device) -> Iterator[Coordinator]:
    with ExitStack() as cleanup:
        store, rank, world = groups.default_store(), dist.get_rank(), dist.get_world_size()
        log, name = CollectiveLog(rank, world), job_name(store, rank)
        log.install()
        cleanup.callback(log.uninstall)
        tree = link_ranks(store, name, rank, world)
        cleanup.callback(tree.links.clear)
        coordinator = GroupCoordinator(device, log, Mailbox(store, name, rank, world), tree)
        coordinator.mailbox.open()
        cleanup.callback(coordinator.mailbox.close)
        cleanup.push(coordinator.cleanup)
        try:
            yield coordinator
            coordinator.end_together()  # no rank leaves while another may still fail
        except BaseException as error:
            replacement = coordinator.stop.error_for(error)
            if replacement is error:
                raise
            raise replacement from replacement.__cause__
        coordinator.stop.phase = Phase.FINISHED
        coordinator.mailbox.close()
        with suppress(RuntimeError):  # every rank has finished, so one that is lost now has cost nothing
            coordinator.exchange([0])  # rank 0 may host the store, so it outlasts all listeners
