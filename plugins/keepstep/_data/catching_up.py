"""Brings new loaders to the place of a bookmark. No communication, but for the loaders' own."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from keepstep._data import loaders as about
from keepstep._data.bookmark import ITER, Bookmark
from keepstep._data.reading import Reading
from keepstep._data.stored_batches import restored
from keepstep._step.state.rng.global_state import RandomState

Start = Callable[[], Iterator[Any]]  # a trainer's `iter` of its loaders


class Rest(NamedTuple):
    """The rest of a resumed epoch."""

    batches: Iterator[Any]
    taken: Sequence[Any] = ()  # batches that the loaders have given already, which come before the others
    problem: str = ""


def restore_random(state: list[Any], device: torch.device) -> None:
    RandomState.from_plain(state, device).restore()


def carried_states(saved: Bookmark, loaders: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each loader that takes a state into the next epoch, with that state."""
    _, states = saved.loader_states or (0, [])
    carried = []
    for loader, state in zip(loaders, states, strict=False):
        # A stream that has run out starts over by itself. Given its last state, it might stay at its end.
        if about.length(loader) is None and (saved.looks_ahead or saved.is_exhausted):
            continue
        carried.append((loader, state))
    return carried


def to_end_of_epoch(saved: Bookmark, loaders: Sequence[Any], device: torch.device) -> None:
    """Puts the loaders as the epoch has left them. The global generators stay as they are."""
    now = RandomState(device)
    place, _ = saved.loader_states or (0, [])
    for loader, state in carried_states(saved, loaders):
        loader.load_state_dict(state)
        batches = iter(loader)
        # A stream may start over only when it runs out, so the fetch that found its end is made too.
        fetches = saved.done + saved.is_exhausted - place
        if not about.is_stream(loader):
            # A sampler takes up its state only at a fetch.
            fetches = max(1, saved.done + 1 - place)
        for _ in range(fetches):
            next(batches, None)
    about.restore_surroundings(loaders, saved.at_end)
    now.restore()


class Rereading:
    """One pass over the epoch, in which each batch is made from the random state that first made it."""

    def __init__(self, saved: Bookmark, reading: Reading, start: Start, skipped: int = 0) -> None:
        """`start` leaves out the first `skipped` batches."""
        self._saved = saved
        self._reading = reading
        about.restore_surroundings(reading.loaders, saved.at_start)
        restore_random(saved.before_fetch[ITER], reading.device)
        reading.begin()
        self.batches = start()
        reading.count = skipped
        self._draws_order = not saved.loader_states

    def fetch_until(self, last: int) -> Iterator[Any]:
        """Ends early if the loaders run out."""
        reading = self._reading
        while reading.count < last:
            number = reading.count + 1
            if self._draws_order:
                number = 1
                self._draws_order = False
            if state := self._saved.before_fetch.get(number):
                restore_random(state, reading.device)
            try:
                yield reading.fetch(self.batches)
            except StopIteration:
                return

    def drop_the_done(self) -> Iterator[Any]:
        """Returns the rest of the epoch."""
        for _ in self.fetch_until(self._saved.done):
            pass
        return self.batches


def after_the_first(saved: Bookmark, reading: Reading, start: Start) -> Iterator[Any]:
    """The saved epoch from its second batch on, for a loop that passes over those that are done."""
    rereading = Rereading(saved, reading, start)

    def done_batches() -> Iterator[Any]:
        yield from islice(rereading.fetch_until(saved.done), 1, None)
        restore_random(saved.random, reading.device)

    return chain(done_batches(), reading.following(rereading.batches))


def by_states(saved: Bookmark, reading: Reading, start: Start) -> Rest | None:
    """The rest of the epoch, from stateful loaders. None if they may have drawn another order."""
    assert saved.loader_states is not None
    place, states = saved.loader_states
    loaders = reading.loaders
    unordered = []
    if not saved.looks_ahead:
        unordered = list(filter(about.state_may_lack_order, loaders))

    def start_from_states() -> Iterator[Any]:
        for loader, state in zip(loaders, states, strict=True):
            loader.load_state_dict(state)
        with about.seeding_aside(loaders):
            if saved.looks_ahead:  # `start` may make the next batch
                restore_random(saved.before_fetch[saved.done], reading.device)
            batches = start()
            for loader in unordered:
                about.draw_order_now(loader)
        if any(map(about.opens_at_first_fetch, loaders)):
            return about.opening_with_seeds_aside(loaders, batches)
        return batches

    if saved.is_exhausted or all(about.length(each) == saved.done for each in loaders):
        to_end_of_epoch(saved, loaders, reading.device)
        reading.count = saved.done
        return Rest(iter(()))
    batches = Rereading(saved, reading, start_from_states, min(place, saved.done)).drop_the_done()
    if unordered and reading.has_drawn():
        return None
    return Rest(batches, restored(list(saved.ahead)))


def has_arrived(saved: Bookmark, reading: Reading) -> bool:
    """Whether the last batch was the same again, as far as that can be told."""
    digest = reading.digest(saved.done)
    return reading.count == saved.done and (None in (digest, saved.digest) or digest == saved.digest)
