"""HangReport for a script that knows nothing of keepstep, from `init_process_group` until a rank leaves.

It only looks on: it holds no vote, so the script's collectives run as they would without it. While a
trainer's job runs, that job's own connection takes the place of this one.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.distributed as dist

from keepstep._distributed import Failure, GroupCoordinator, Phase, RollCall, Unreachable, connection
from keepstep._distributed.c10d import groups, stores
from keepstep._distributed.failures import is_lost_peer, is_timeout
from keepstep._distributed.recovery.gate import Stopped
from keepstep._distributed.recovery.leaving import OwnLoopStop
from keepstep._distributed.signals import holding_sigterm
from keepstep._errors import UnsupportedError
from keepstep._frames import raising_line
from keepstep._guards.hang_report.report_file import write_report
from keepstep._guards.hang_report.stacks import is_waiting, summarize_stack
from keepstep._guards.hang_report.watchdog import Watchdog
from keepstep._report import logger, rank_ranges, say, say_on

# Under NCCL, `init_process_group` waits for no peer. So one that is missing may be late, or lack keepstep.
_PATIENCE_SECONDS = 60.0


class OwnLoopWatch:
    """The main thread makes it and calls it."""

    def __init__(self, report_dir: str | None, slow_after: float | None) -> None:
        self._report_dir = report_dir
        self._slow_after = slow_after
        self._rank = dist.get_rank()
        self._directory = os.getcwd()
        self._main_thread = threading.get_ident()
        self._job = ""
        self._is_announced = False
        self._is_first_to_leave = False
        # This is why the job has stopped, once this rank has left it.
        self._cause: Failure | None = None
        # These two are None while a trainer's job runs, and after the rank has left.
        self._coordinator: GroupCoordinator | None = None
        self._stop: OwnLoopStop | None = None
        self._connection = ExitStack()

    def start(self) -> bool:
        """Collective. Returns whether the watch is on, which it is on all ranks or on none."""
        if dist.get_world_size() == 1:
            return True
        # A group with a store of another kind, such as a fake one, has no peers that keepstep could reach.
        if not stores.is_shared(stores.default_store()):
            return False
        missing = RollCall("watch", "").missing_for_all(_PATIENCE_SECONDS)
        if missing:
            say(
                f"HangReport is off outside a trainer, because {rank_ranges(missing)} did not join it within "
                f"{_PATIENCE_SECONDS:.0f} s. Start the job with `keepstep run` on every node."
            )
            return False
        self.resume()
        return self._coordinator is not None

    def resume(self) -> None:
        """Collective."""
        if not dist.is_initialized():
            return
        try:
            with ExitStack() as cleanup:
                self._connect(cleanup)
                self._connection = cleanup.pop_all()
        except (Unreachable, UnsupportedError) as problem:
            say(f"HangReport is off outside a trainer. It {problem}")

    def _connect(self, cleanup: ExitStack) -> None:
        coordinator = connection.set_up(torch.device("cpu"), cleanup, OwnLoopStop)
        stop = coordinator.stop
        assert isinstance(stop, OwnLoopStop)
        self._job = coordinator.mailbox.name
        # This also ends the votes with which a job's coordinator checks collectives.
        coordinator.interceptor.before = self._announce_in_backward
        watchdog = Watchdog(coordinator, None, self._slow_after, has_lockstep=False)
        cleanup.callback(watchdog.close)
        stop.is_stuck = lambda: watchdog.seconds_blocked() > 0 and self._waits_for_collective()
        stop.position = self._position
        stop.on_cause = self._report
        cleanup.enter_context(connection.standing_by(self))
        self._coordinator = coordinator
        self._stop = stop

    def pause(self) -> None:
        """Collective."""
        coordinator = self._coordinator
        assert coordinator is not None
        # The trainer's job names all of its guards.
        self._is_announced = True
        # A vote would also compare the collectives so far, which are the script's own affair.
        coordinator.meet()
        connection.finish(coordinator)
        self._disconnect()

    def _disconnect(self) -> None:
        self._coordinator = None
        self._stop = None
        self._connection.close()

    def announce(self) -> None:
        if not self._is_announced:
            self._is_announced = True
            say_on("HangReport")

    def _announce_in_backward(self, *_: object) -> None:
        """Gradients are being reduced, so the script trains in a loop of its own."""
        if not self._is_announced and torch._C._current_graph_task_id() != -1:
            self.announce()

    def _waits_for_collective(self) -> bool:
        """Under NCCL a host may wait on any line, but only while its device has work left."""
        return is_waiting(sys._current_frames()[self._main_thread]) or groups.is_a_device_busy()

    def _position(self) -> str:
        frame = sys._current_frames()[self._main_thread]
        return summarize_stack(frame, {}, self._directory + os.sep).text

    def _report(self, cause: Failure) -> None:
        """The script may catch the exception that follows, so the log gets the whole cause."""
        self.announce()
        logger.error("keepstep: %s: %s", cause.kind, cause.message)
        write_report(cause, self._report_dir, self._directory, self._job)

    def fail(self, error: BaseException, show: Callable[[BaseException], object]) -> None:
        """Leaves with an uncaught exception. If it is only the effect of a fault, its cause is shown."""
        if _is_effect(error):
            # A launcher sends SIGTERM to the survivors of a failed rank before they have said why they stop.
            with holding_sigterm(is_dropped=lambda: True):
                self.leave("has exited", error)
                if self._cause is not None:
                    error = _explained(error, self._cause)
                show(error)
            return
        show(error)
        self.leave("has exited", error)
        if self._is_first_to_leave and isinstance(error, Exception):
            self._report(Failure.of(error, self._rank))

    def leave(self, how: str, error: BaseException | None, waits_for_device: bool = False) -> None:
        """Ends the watch on this rank. It raises nothing, and waits for no peer's main thread."""
        stop = self._stop
        if stop is None:
            return
        if waits_for_device and error is None and groups.any_is_asynchronous():
            # Destroying the groups would wait for their collectives too, but with nobody watching.
            groups.wait_for_all_devices()
        self.announce()
        failure = None
        position = ""
        if error is not None:
            failure = Failure.of(error, self._rank)
            position = raising_line(error).removeprefix(self._directory + os.sep)
        with holding_sigterm(is_dropped=stop.has_cause):
            stop.settle(_is_effect(error), position)
            if stop.cause is None:
                self._is_first_to_leave = stop.leave(f"{how}   {self._position()}", failure)
                stop.phase = Phase.FINISHED
            self._cause = stop.cause
            self._disconnect()


def _explained(effect: BaseException, cause: Failure) -> BaseException:
    message = cause.message
    if isinstance(effect, dist.DistError):
        # Unlike gloo's word of a closed connection, this may be a fault of its own.
        message += f"\nThis rank has raised {type(effect).__name__}: {effect}"
    return cause._replace(message=message).exception().with_traceback(effect.__traceback__)


def _is_effect(error: BaseException | None) -> bool:
    """Whether the error only shows that a peer is gone, or that keepstep has stopped the job."""
    if error is None:
        return False
    return isinstance(error, Stopped) or (is_lost_peer(error) and not is_timeout(error))
