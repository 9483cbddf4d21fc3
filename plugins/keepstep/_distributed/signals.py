"""Holds a scheduler's signals until all ranks can act on them at the same point.

A trainer's handler runs collectives or raises. In the middle of a step, that leaves the ranks out of step.
"""

import os
import signal
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

# A vote carries the counts of all held signals in one integer, with this many bits for each.
_BITS = 16
_MOST = 2**_BITS - 1


@dataclass
class _HeldSignal:
    """One preemption reaches each rank at another time and must be acted on once, so this keeps counts."""

    number: int
    handler: Callable[[int, FrameType | None], object] | None = None
    received: int = 0  # This rank has received it so often.
    agreed: int = 0  # This is the highest count that any rank has given in a vote.
    delivered: int = 0


def _is_main_thread() -> bool:
    """Only the main thread can set a signal handler."""
    return threading.current_thread() is threading.main_thread()


class HeldSignals:
    """Counts the signals that a rank receives, and runs their handlers once a vote has told all ranks."""

    def __init__(self) -> None:
        self.counts = 0  # These are the packed counts that this rank has received. Every vote carries them.
        self._held: list[_HeldSignal] = []
        self._process = os.getpid()

    def hold(self, numbers: Iterable[int]) -> bool:
        """Begins to hold the signals. Returns False if another session of the process holds them already.

        All ranks must name the same signals. One that has no Python handler keeps its default effect.
        """
        if self._held:
            return False
        self._held = [_HeldSignal(number) for number in dict.fromkeys(numbers)]
        if _is_main_thread():
            for held in self._held:
                handler = signal.getsignal(held.number)
                if callable(handler):
                    held.handler = handler
                    signal.signal(held.number, self._receive)
        return True

    def _receive(self, number: int, frame: FrameType | None) -> None:
        held = next(held for held in self._held if held.number == number)
        if os.getpid() != self._process:
            # A forked child, such as a loader's worker, has no batch to finish.
            if held.handler is not None:
                held.handler(number, frame)
            return
        held.received = min(held.received + 1, _MOST)
        self.counts = sum(each.received << (_BITS * index) for index, each in enumerate(self._held))

    def hear(self, counts: Collection[int]) -> None:
        """Takes the distinct `counts` of the ranks from a vote."""
        if not any(counts):
            return
        for index, held in enumerate(self._held):
            for packed in counts:
                held.agreed = max(held.agreed, (packed >> (_BITS * index)) & _MOST)

    def deliver(self) -> None:
        """Runs the handlers of the signals that votes have told of. All ranks call it at the same point."""
        for held in self._held:
            if held.agreed > held.delivered:
                held.delivered = held.agreed
                if held.handler is not None:
                    held.handler(held.number, None)

    def release(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Puts the handlers back and raises what is still held. It is an exit callback for an ExitStack."""
        ours = [held for held in self._held if signal.getsignal(held.number) == self._receive]
        for held in ours:
            signal.signal(held.number, held.handler)
        if error_type is not None:
            return  # An error that ends the run matters more than a late signal.
        for held in ours:
            if held.received > held.delivered:
                signal.raise_signal(held.number)


@contextmanager
def holding_sigterm(is_dropped: Callable[[], bool]) -> Iterator[None]:
    """Holds SIGTERM on this rank alone until the block ends, and then raises it unless it `is_dropped`."""
    handler = signal.getsignal(signal.SIGTERM)
    # A handler that was not set from Python reads as None, and could not be put back.
    if handler is None or not _is_main_thread():
        yield
        return
    received = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        if received and not is_dropped():
            signal.raise_signal(signal.SIGTERM)
