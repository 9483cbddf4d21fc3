"""Holds a scheduler's signals until all ranks can act on them at the same point.

A trainer's handler runs collectives or raises. In the middle of a step, that leaves the ranks out of step.
"""

import os
import signal
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

_BITS = 16
_MOST = 2**_BITS - 1


@dataclass
class _Held:
    """Counts, because one preemption reaches each rank at another time and must be acted on once."""

    number: int
    handler: Any = None
    received: int = 0  # by this rank
    agreed: int = 0  # the most that any rank has told of
    delivered: int = 0


class HeldSignals:
    def __init__(self) -> None:
        self.counts = 0  # of the signals that this rank has received, packed. Every vote carries it.
        self._held: list[_Held] = []
        self._process = os.getpid()

    def hold(self, numbers: Iterable[int]) -> bool:
        """All ranks name the same signals. One that has no Python handler keeps its default effect.

        False if another session of the process holds them already.
        """
        if self._held:
            return False
        self._held = [_Held(number) for number in dict.fromkeys(numbers)]
        for held in self._held if threading.current_thread() is threading.main_thread() else ():
            if callable(signal.getsignal(held.number)):
                held.handler = signal.signal(held.number, self._receive)
        return True

    def _receive(self, number: int, frame: Any) -> None:
        held = next(held for held in self._held if held.number == number)
        if os.getpid() != self._process:  # a forked child has no batch to finish
            held.handler(number, frame)
            return
        held.received = min(held.received + 1, _MOST)
        self.counts = sum(held.received << _BITS * place for place, held in enumerate(self._held))

    def hear(self, counts: Collection[int]) -> None:
        """Takes the ranks' `counts` from a vote."""
        for place, held in enumerate(self._held) if any(counts) else ():
            held.agreed = max(held.agreed, *(packed >> _BITS * place & _MOST for packed in counts))

    def deliver(self) -> None:
        """Runs the handlers of what the last vote told of. All ranks call it at the same point."""
        for held in self._held:
            if held.agreed > held.delivered:
                held.delivered = held.agreed
                if held.handler:
                    held.handler(held.number, None)

    def release(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Puts the handlers back, as an exit callback. An error that ends the run outranks a late signal."""
        ours = [held for held in self._held if signal.getsignal(held.number) == self._receive]
        for held in ours:
            signal.signal(held.number, held.handler)
        for held in ours:
            if held.received > held.delivered and error_type is None:
                signal.raise_signal(held.number)
