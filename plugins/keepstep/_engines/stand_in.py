"""The interface of a stand-in, through which a rank joins the collectives of modules that it skips.

A stand-in reports each collective that its engine is about to issue as an *event*, and can *serve* any
event for a peer: it adds its shard to a gather, or zeros to a reduction. Serving calls no module and
leaves the engine's own state as it was, so ranks need not agree on anything but the order of events.
Lockstep's scheduler gives them that order.

While all ranks take one path, the engine prefetches as it likes, and its gathers are `GATHER` events. Once
they diverge their guesses would differ, so the engine is *managed*: it asks for weights when it needs them
(`USE`), and the scheduler does the prefetching (`fetch`).
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from keepstep._engines.base import Engine
from keepstep._patching import never_compiled, overridden, require

# These are the kinds of event.
GATHER = "gather"  # The engine gathers weights by itself.
USE = "use"  # A managed engine needs weights, and the scheduler gathers them.
REDUCE = "reduce"  # The engine reduces a gradient, or adds it to a bucket.
FLUSH = "flush"  # The engine reduces whatever is left in its buckets.


class Event(NamedTuple):
    """A collective of an engine, in terms that mean the same on every rank."""

    kind: str
    indices: tuple[int, ...] = ()  # of the units or parameters, in the order of the model's definition
    dtype: torch.dtype | None = None  # of a gather, if the engine has more than one

    @property
    def place(self) -> int:
        """It grows with how late in the model's definition the event's module comes."""
        return max(self.indices, default=-1)


class StandIn:
    """As it stands, this is the stand-in of a model that needs no other rank.

    A subclass's constructor patches its engine until `cleanup` closes. It raises UnsupportedError if a
    private name is missing, or if standing in would be unsound. In a pass, every rank calls `begin`,
    `begin_backward`, `end_backward` and `finish`, and an evaluation calls only the first and the last.
    """

    has_events = False  # whether its events depend on the path that a rank takes
    prefetch_budget = 0  # how much one fetch may gather, in units of `size`. It gathers at least one event.
    prefetches_in_forward = False

    def __init__(self, engine: Engine, names: Mapping[nn.Module, str], cleanup: ExitStack) -> None:
        self.engine = engine
        self.names = names
        self.cleanup = cleanup
        # The scheduler sets this. It returns when it is an event's turn, and for a USE with what was fetched.
        self.need: Callable[[Event], Any] = lambda event: None
        # This is true during a pass, except inside the engine's own communication.
        self.is_watching = False
        self.is_managed = False
        # For each bit of `absent`, this has the name of the module that it stands for.
        self.owners: list[str] = []
        self._managing = cleanup.enter_context(ExitStack())

    def intercept(
        self, owner: object, name: str, handler: Callable[..., object], until: ExitStack | None = None
    ) -> None:
        """Makes `owner.name(...)` call `handler(original, ...)` during a pass.

        Nothing is watched while the handler runs, or its collectives would be taken for the user's.
        """
        require(owner, name)
        original = getattr(owner, name)

        @never_compiled
        def intercepted(*args: object, **kwargs: object) -> object:
            if not self.is_watching:
                return original(*args, **kwargs)
            self.is_watching = False
            try:
                return handler(original, *args, **kwargs)
            finally:
                self.is_watching = True

        if until is None:
            until = self.cleanup
        until.enter_context(overridden(owner, name, intercepted))

    def manage(self, is_managed: bool) -> None:
        """Takes the prefetching away from the engine, or gives it back. All ranks do so between passes."""
        self.is_managed = is_managed
        self._managing.close()
        if is_managed:
            self.stop_prefetching(self._managing)

    def stop_prefetching(self, until: ExitStack) -> None:
        """Makes the engine ask for weights only when it needs them."""

    # The course of a pass.

    def variant(self) -> Hashable:
        """Returns the engine's state that decides the coming pass's events. It is the same on all ranks."""
        return None

    def begin(self, training: bool) -> None:
        """Precedes forward on all ranks, so it may issue collectives."""

    def begin_backward(self, has_loss: bool) -> None:
        """Precedes backward, which a rank with no loss runs on a tensor that is not from the model."""

    def end_backward(self, has_loss: bool) -> None:
        """Follows this rank's own backward, while its peers may still be in theirs."""

    def is_reducing(self) -> bool:
        """Whether the collective being issued is the engine's own, though nothing intercepted it."""
        return False

    def progress(self) -> str:
        """Describes what else must be equal on all ranks before a collective of the user's in backward."""
        return ""

    def absent(self) -> int:
        """Returns a bit for each parameter or unit to which this rank has given only zeros."""
        return 0

    def finish(self, absent_everywhere: int, is_irregular: bool) -> None:
        """Ends a pass, once all ranks have met.

        A gradient that is absent on every rank goes back to None, or weight decay and momentum would move a
        parameter that nobody used. If the pass `is_irregular`, the ranks' engines may be in different states,
        and each must be brought to the same one.
        """

    def take_buffers_from(self, rank: int) -> None:
        """Follows a pass in which rank 0 had no loss, and `rank` had one. Collective."""

    def abandon(self) -> None:
        """Forgets the pass in progress."""

    # What the scheduler asks for.

    def serve(self, event: Event) -> None:
        """Takes part in an event that only other ranks need. It is never a USE."""
        raise NotImplementedError

    def fetch(self, events: Sequence[Event]) -> Sequence[object]:
        """Gathers the weights of each of some USE events, without showing them to the engine."""
        raise NotImplementedError

    def drop(self, fetched: Any) -> None:
        """Lets go of an item of `fetch` that this rank does not use."""

    def size(self, event: Event) -> int:
        """Returns how much of the `prefetch_budget` a USE event takes."""
        return 1

    def modules(self, event: Event) -> Iterable[str]:
        """Returns the names of an event's modules, for the report of where ranks have diverged."""
        return ()


def bits(mask: int) -> Iterator[int]:
    """Yields the position of each bit that is set, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


@contextmanager
def thawed(parameter: Tensor) -> Iterator[None]:
    """Lets a frozen parameter take a hook or a gradient.

    An engine goes on reducing a parameter that was frozen after the engine was built.
    """
    before = parameter.requires_grad
    parameter.requires_grad = True
    try:
        yield
    finally:
        parameter.requires_grad = before
