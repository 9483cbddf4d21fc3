"""Compares values on the ranks' devices with no sync and no exchange of their own.

The values are read a batch late, when the device has long finished them, and travel with a later vote.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from keepstep._distributed.coordinator import Coordinator
from keepstep._distributed.votes import DeferredVote, VoteResult

T = TypeVar("T")


def runs_ahead(device: torch.device) -> bool:
    """Whether the host runs ahead of this device, so that reading a new value would make it wait."""
    return device.type != "cpu"


class Event(Protocol):
    def record(self) -> None: ...
    def synchronize(self) -> None: ...


def record_event(device: torch.device) -> Event | None:
    """Marks the work that is queued on the device's current stream. The CPU has no queue, and gives None."""
    if device.type == "cpu":
        return None
    module = torch.get_device_module(device)
    event: Event = module.Event()
    # `record` is given no stream: up to torch 2.10 it takes no `torch.Stream`, and on MPS none at all.
    if hasattr(module, "device"):
        with module.device(device):
            event.record()
    else:
        event.record()
    return event


class LateValues:
    """A tensor on its way to the host."""

    def __init__(self, values: Tensor) -> None:
        self._copy = values.detach().to("cpu", non_blocking=True, copy=True)
        self._arrival = record_event(values.device)

    def read(self) -> Any:
        """Returns what `Tensor.tolist` does. It waits only for the work that was queued before the copy."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy.tolist()


@dataclass
class _Question(Generic[T]):
    context: T
    answer: Callable[[], Hashable]
    vote: DeferredVote | None = None  # It is None until the answer has been sent.


class LateVotes(Generic[T]):
    """A queue of questions, each of which is asked in one batch, sent in the next, and heard after a vote.

    All ranks must make the same calls at the same points, outside an attempt.
    """

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._questions: deque[_Question[T]] = deque()

    def ask(self, context: T, answer: Callable[[], Hashable]) -> None:
        """Queues a question. `answer` runs at the next `send`, or at once if the device is the CPU."""
        self._questions.append(_Question(context, answer))
        if not runs_ahead(self._coordinator.device):
            self.send()

    def send(self) -> None:
        """Reads the answers. Call it a batch after `ask`, so that the device has work queued meanwhile."""
        for question in self._questions:
            if question.vote is None:
                question.vote = self._coordinator.send_along(question.answer())

    def heard(self, waits: bool = False) -> Iterator[tuple[T, VoteResult]]:
        """Yields the context and the ranks' answers of each question that a vote has settled.

        With `waits` it settles all questions first, which costs a device sync and a vote.
        """
        if waits and self._questions:
            self.send()
            self._coordinator.vote(None, kind="late")
        while self._questions:
            vote = self._questions[0].vote
            if vote is None or vote.heard is None:
                return
            yield self._questions.popleft().context, vote.heard
