"""The step protocol: what the guards ask of all ranks together."""

import array
import pickle
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from keepstep._distributed.abandoning import Abandoned, Abandonment
from keepstep._distributed.abort import Phase, Stop, Stopped
from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.log import CollectiveLog
from keepstep._distributed.failures import Failure, is_lost_peer, is_out_of_memory, is_timeout, release_frames
from keepstep._distributed.mailbox import Mailbox
from keepstep._distributed.signals import HeldSignals
from keepstep._errors import HangError
from keepstep._frames import calling_line
from keepstep._report import fingerprint, rank_table

_ROW = 16
_SAME_LOOPS = "Every rank must run the same loops for the same number of steps."
_Box = tuple["array.array[int]", "array.array[int]", Callable[[], None]]


class Redo(Exception):
    """Raise it in an attempt to have all ranks start over."""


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
    is_committed = False  # set it to let the last exchange close the attempt. Nothing may fail after that.
    on_collective: Callable[[str], None] | None = None  # before each of an attempt, with its operator's name
    note = ""  # what the main thread is doing, where its stack does not tell

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.signals = HeldSignals()

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        """Each rank's numbers. Collective, on the host: all ranks pass equally many, at the same point."""
        return [list(numbers)]

    def share(self, value: Any, source: int) -> Any:
        """One rank's picklable value. Collective, and two exchanges."""
        return value

    def gather(self, value: Any) -> list[Any]:
        """Each rank's picklable value, which must be small. Collective, and two exchanges."""
        data = pickle.dumps(value)
        words = -(-max(self.exchange([len(data)]))[0] // 8)
        rows = self.exchange(array.array("q", data.ljust(8 * words)))
        return [pickle.loads(array.array("q", row).tobytes()) for row in rows]

    def end_together(self) -> None:
        """Raises on all ranks unless all have come to the end of the run. Collective."""

    def attempt(self, body: Callable[[], None]) -> FailedAttempt | None:
        """Runs `body`, which must not update weights. None if it finished on all ranks. Collective."""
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

    def __init__(self, device: torch.device, cleanup: ExitStack) -> None:
        super().__init__(device)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.cleanup = cleanup
        self.log = CollectiveLog()
        self._boxes: dict[int, _Box] = {}
        self._outer_error: BaseException | None = None
        timeout = groups.default_timeout()
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._group_name = self._group.group_name
        cleanup.callback(lambda: dist.destroy_process_group(self._group) if dist.is_initialized() else None)
        self.log.install()
        cleanup.callback(self.log.uninstall)
        # The store may outlive a restarted job, so each coordinator has a name of its own.
        token = torch.tensor([secrets.randbits(62)], device="cpu")
        dist.broadcast(token, 0, self._group)
        name = f"keepstep/{token.tolist()[0]}"
        self.mailbox = Mailbox(groups.default_store(), name, self.rank, self.size)
        cleanup.callback(self.mailbox.close)
        self.stop = Stop(self.log, self.mailbox, device, self.gone)
        self._abandonment = Abandonment(self.log, self.mailbox, timeout.total_seconds(), self._is_hopeless)

    def gone(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if rank != self.rank and groups.is_gone(self._group, rank)]

    def _is_hopeless(self, ranks: Iterable[int]) -> bool:
        return bool(self.stop.cause or self.gone(ranks))

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        # Padded, because gloo aborts the process if ranks that are out of step send different sizes.
        count, width = len(numbers), ((len(numbers) + 1) // _ROW + 1) * _ROW
        copies, all_ranks, vote = self._boxes.get(width) or self._box(width)
        row = [count, self.signals.counts, *numbers, *[0] * (width - count - 2)]
        copies[:] = array.array("q", row) * self.size
        self._meet(vote)
        if all_ranks[::width].count(count) != self.size:
            raise self._disagreement(f"in a step, from {calling_line()}", _SAME_LOOPS)
        self.signals.hear(all_ranks[1::width])
        return [all_ranks[start : start + count].tolist() for start in range(2, len(all_ranks), width)]

    def _meet(self, collective: Callable[[], object]) -> None:
        """Runs a collective on the coordinator's own group, and returns only if its result can be trusted."""
        try:
            collective()
        except RuntimeError as error:
            # A timeout has closed the connections by which peers know that this rank is alive.
            if is_timeout(error) and not (self.stop.cause or self.stop.phase is Phase.FINISHED):
                self.stop.abort_all(Failure.of(error, self.rank))
            raise
        if self._abandonment.is_frozen:  # a peer's share may be a dummy
            raise Abandoned

    def _box(self, width: int) -> _Box:
        """Tensors that share the memory of plain arrays, so that an exchange allocates none."""
        if len(self._boxes) > 8:
            self._boxes.clear()
        copies, all_ranks = (array.array("q", bytes(8 * width * self.size)) for _ in range(2))
        with torch.inference_mode(False):
            source, output = (torch.frombuffer(box, dtype=torch.int64) for box in (copies, all_ranks))
        self._boxes[width] = copies, all_ranks, self.log.voting(self._group, output, source)
        return self._boxes[width]

    def agree(self, doing: str, advice: str) -> None:
        """Raises on all ranks unless all are `doing` the same. Collective; never pairs with `exchange`."""
        with torch.inference_mode(False):
            extremes = torch.tensor([number := fingerprint(doing), -number], device="cpu")
            self._meet(lambda: dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group))
        if sum(extremes.tolist()):
            raise self._disagreement(doing, advice)

    def end_together(self) -> None:
        self.agree("ending the run", _SAME_LOOPS)

    def _disagreement(self, doing: str, advice: str) -> HangError:
        table = rank_table(dict(enumerate(self.gather(doing))))
        return HangError(f"Ranks disagree on what comes next.\n{table}\n{advice}")

    def share(self, value: Any, source: int) -> Any:
        data = pickle.dumps(value) if source == self.rank else b""
        length = self.exchange([len(data)])[source][0]
        buffer = bytearray(data.ljust(length))
        with torch.inference_mode(False):
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, self._group)
        if self._abandonment.is_frozen:
            raise Abandoned
        return pickle.loads(buffer)

    def attempt(self, body: Callable[[], None]) -> FailedAttempt | None:
        self.is_committed, self._outer_error = False, sys.exc_info()[1]
        self._abandonment.begin_attempt()
        self.log.before = self._before_collective
        try:
            body()
            if not self.is_committed:
                self.exchange([0])
            self.log.forget_options()
            return None
        except Exception as error:
            is_too_late = self.is_committed or self.log.is_skewed or self.stop.cause
            if is_too_late or isinstance(error, Stopped) or is_lost_peer(error):
                raise
            # Once frozen, any other error may be the effect of a peer's zeros.
            is_own = is_out_of_memory(error) or not self._abandonment.is_frozen
            own = error if is_own else None
            if not _is_fatal(own):
                release_frames(error)
        finally:
            self.log.before = None
        if own is None or not _is_fatal(own):
            return self._abandon(own)
        # Whatever goes wrong from here on says less than this error does.
        with suppress(Exception), self.stop.unless_told_in_time(own):
            return self._abandon(own)
        raise own

    def _abandon(self, own: Exception | None) -> FailedAttempt:
        self._abandonment.drain(self.device)
        failed = [rank for rank, (fatal,) in enumerate(self.exchange([_is_fatal(own)])) if fatal]
        if not failed:
            return self._failed_attempt(own, None)
        mine = Failure.of(own, self.rank) if own and self.rank in failed else None
        first: Failure = self.share(mine, failed[0])
        return self._failed_attempt(own, mine.exception(own) if mine else first.exception())

    def _before_collective(self, operator: str, group_id: Any) -> None:
        if group_id == self._group_name:
            return
        # A `finally` clause on the way out of a failure would issue what no peer expects.
        error = sys.exc_info()[1]
        if error is not None and error is not self._outer_error and is_out_of_memory(error):
            raise error
        if self.on_collective is not None:
            self.on_collective(operator)
        if self.votes_before_collectives:
            self.exchange([0])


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
        coordinator = GroupCoordinator(device, cleanup)
        try:
            coordinator.exchange([0])  # every listener is ready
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
