"""The interface of a stand-in. This base class suits a model that needs no other rank.

A stand-in reports each collective that its engine is about to issue as an *event*, and can *serve* any
event for a peer: it adds its shard to a gather, or zeros to a reduction. Serving calls no module and
leaves the engine's own state as it was, so ranks need not agree on anything but the order of events.

While all ranks take one path, the engine prefetches as it likes, and its gathers are `GATHER` events. Once
they diverge their guesses would differ, so the engine is *managed*: it asks for weights when it needs them
(`USE`), and the scheduler does the prefetching (`fetch`).
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from keepstep._patching import never_compiled, overridden, require

GATHER, USE, REDUCE, FLUSH = "gather", "use", "reduce", "flush"
Event = tuple[str, Any]


class StandIn:
    has_events = False
    prefetch_budget = 0  # what one fetch may hold beyond its first unit, in units of `size`
    prefetches_in_forward = False

    def __init__(self, engine: Any, names: Mapping[nn.Module, str], cleanup: ExitStack) -> None:
        self.engine, self.names, self.cleanup = engine, names, cleanup
        self._managing = cleanup.enter_context(ExitStack())
        # Returns when it is the turn of an event. For a USE, with what `fetch` made for it.
        self.need: Callable[[Event], Any] = lambda _: None
        self.is_watching = False  # in a pass, and outside the engine's own communication
        self.is_managed = False
        self.owners: list[str] = []  # for each bit of `absent`, the name of its module
        self.set_up()

    def set_up(self) -> None:
        """Probes and patches the engine. Raises UnsupportedError where standing in would be unsound."""

    def intercept(self, owner: Any, name: str, handler: Any, until: ExitStack | None = None) -> None:
        """During a pass, `owner.name(...)` calls `handler(original, ...)`."""
        require(owner, name)
        original = getattr(owner, name)

        @never_compiled
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if not self.is_watching:
                return original(*args, **kwargs)
            self.is_watching = False
            try:
                return handler(original, *args, **kwargs)
            finally:
                self.is_watching = True

        (until or self.cleanup).enter_context(overridden(owner, name, intercepted))

    def manage(self, is_managed: bool) -> None:
        self.is_managed = is_managed
        self._managing.close()
        if is_managed:
            self.stop_prefetching(self._managing)

    def stop_prefetching(self, until: ExitStack) -> None:
        """Makes the engine ask for weights only when it needs them."""

    def variant(self) -> Hashable:
        """What, the same on all ranks, makes the coming pass's events differ from another's."""
        return None

    def begin(self, training: bool) -> None:
        """Before forward, on all ranks. It may issue collectives."""

    def begin_backward(self, has_loss: bool) -> None:
        """Before backward. A rank with no loss runs it on a tensor that has nothing to do with the model."""

    def end_backward(self, has_loss: bool) -> None:
        """After this rank's own backward, while its peers may still be in theirs."""

    def is_reducing(self) -> bool:
        """Whether the collective being issued is the engine's own, though nothing intercepted it."""
        return False

    def progress(self) -> str:
        """What else must be equal on all ranks before a collective of the user's in backward."""
        return ""

    def absent(self) -> int:
        """A bit for each parameter to which this rank has given only zeros."""
        return 0

    def finish(self, absent_everywhere: int, is_irregular: bool) -> None:
        """Ends a pass. If `is_irregular`, ranks' engines may be in different states, and must be evened."""

    def take_buffers_from(self, rank: int) -> None:
        """After a pass in which rank 0 had no loss. Collective."""

    def abandon(self) -> None:
        """Forgets the pass in progress."""

    def serve(self, event: Event) -> None:
        raise NotImplementedError

    def fetch(self, keys: Sequence[Any]) -> list[Any]:
        """Gathers the weights of some USE events, without showing them to the engine."""
        raise NotImplementedError

    def drop(self, fetched: Any) -> None:
        """For what `fetch` made and this rank does not use."""

    def size(self, key: Any) -> int:
        return 1

    def place(self, event: Event) -> int:
        """Grows with how late in the model's definition the event's module comes."""
        return int(event[1])

    def modules(self, event: Event) -> Iterable[str]:
        return [self.owners[self.place(event)]]


def bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


@contextmanager
def thawed(parameter: Tensor) -> Iterator[None]:
    """An engine still reduces a parameter that was frozen after it was built, and it may thaw again."""
    before, parameter.requires_grad = parameter.requires_grad, True
    try:
        yield
    finally:
        parameter.requires_grad = before
