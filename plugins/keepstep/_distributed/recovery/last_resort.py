"""Ends a process whose main thread no abort can release.

A group's first NCCL collective blocks the host until all ranks have come to set up its communicator. Until
then there is nothing to abort, and Python can raise nothing in that thread.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from keepstep._distributed.c10d.interceptor import is_issuing
from keepstep._distributed.failures import Failure

# This is longer than a launcher takes to act on a peer's exit, and shorter than torchrun waits to SIGKILL.
_PATIENCE_SECONDS = 15.0


def exit_unless_released(
    thread: int, is_released: threading.Event, cause: Callable[[], Failure | None]
) -> None:
    """Returns at once, and exits the process later if `thread` is still inside a collective by then.

    A thread that is busy with anything else is left to finish that.
    """

    def watch() -> None:
        if is_released.wait(_PATIENCE_SECONDS):
            return
        frame = sys._current_frames().get(thread)
        if frame is None or not is_issuing(frame):
            return
        with suppress(OSError, ValueError):  # The streams may be closed.
            failure = cause()
            if failure is not None:
                print(f"{failure.kind}: {failure.message}", file=sys.stderr)
            print(
                "keepstep: this rank is blocked in a collective that no abort releases, as while NCCL sets "
                "up a group. So it cannot raise, and exits.",
                file=sys.stderr,
                flush=True,
            )
            sys.stdout.flush()
        os._exit(1)

    threading.Thread(target=watch, name="keepstep-last-resort", daemon=True).start()
