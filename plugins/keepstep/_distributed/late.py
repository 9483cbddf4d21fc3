"""Compares the ranks' device values with no sync and no exchange: they are read late, and ride on a vote."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar, cast

import torch
from torch import Tensor

from keepstep._distributed.coordinator import Coordinator
from keepstep._distributed.votes import Rider, Tally

T = TypeVar("T")


def runs_ahead(device: torch.device) -> bool:
    """Whether reading a new value would make the host wait."""
    return device.type != "cpu"


class Event(Protocol):
    def synchronize(self) -> None: ...


def record_event(device: torch.device) -> Event | None:
    """Marks the work that is queued on the device's current stream. None for the CPU."""
    if device.type == "cpu":
        return None
    module = torch.get_device_module(device)
    event = module.Event()
    # `record` is given no stream: up to torch 2.10 it takes no `torch.Stream`, and on MPS none at all.
    with module.device(device) if hasattr(module, "device") else nullcontext():
        event.record()
    return cast(Event, event)


class LateValues:
    """A tensor on its way to the host."""

    def __init__(self, values: Tensor) -> None:
        self._copy = values.detach().to("cpu", non_blocking=True, copy=True)
        self._arrival = record_event(values.device)

    def read(self) -> Any:
        """Waits only for the work that was queued before the copy."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy.tolist()


@dataclass
class _Question(Generic[T]):
    context: T
    answer: Callable[[], Hashable]
    rider: Rider | None = None


class LateVotes(Generic[T]):
    """All ranks make the same calls at the same points, outside an attempt."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._questions: deque[_Question[T]] = deque()

    def ask(self, context: T, answer: Callable[[], Hashable]) -> None:
        """`answer` runs at the next `send`, or at once if it cannot have to wait for a device."""
        self._questions.append(_Question(context, answer))
        if not runs_ahead(self._coordinator.device):
            self.send()

    def send(self) -> None:
        """Call it a batch after `ask`, so that the device has work queued while the host reads."""
        for question in self._questions:
            question.rider = question.rider or self._coordinator.send_along(question.answer())

    def heard(self, waits: bool = False) -> Iterator[tuple[T, Tally]]:
        """The ranks' answers that a vote has brought. With `waits`, all of them, for a sync and a vote."""
        if waits and self._questions:
            self.send()
            self._coordinator.vote(None, kind="late")
        while self._questions and (rider := self._questions[0].rider) and rider.heard:
            yield self._questions.popleft().context, rider.heard
