"""Brings new loaders to the place of a bookmark. Nothing here communicates, unless a loader does."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, repeat
from typing import NamedTuple

import torch

from keepstep._data import seeding, stateful_order
from keepstep._data.bookmark import OPENING, Bookmark, StoredRandomState
from keepstep._data.loaders import Loader, StatefulLoader, has_state, is_stream, length
from keepstep._data.recorder import Recorder
from keepstep._data.source import Open
from keepstep._data.stored_batches import restored
from keepstep._step.state.rng.global_state import RandomState


class RestOfEpoch(NamedTuple):
    """The batches of a resumed epoch that are still to be trained on."""

    batches: Iterator[object]
    taken: Sequence[object] = ()  # The loaders have given these already. They come before the others.
    problem: str = ""  # It says why the run may differ from an unbroken one.

    def joined(self) -> Iterator[object]:
        # `chain` would call `iter` on the batches, at which an iterator such as Lightning's starts over.
        return chain(self.taken, map(next, repeat(self.batches)))


def restore_random(state: StoredRandomState, device: torch.device) -> None:
    RandomState.from_plain(state, device).restore()


def carried_states(saved: Bookmark, loaders: Sequence[Loader]) -> list[tuple[StatefulLoader, object]]:
    """Each loader that takes a state into the next epoch, with that state."""
    carried = []
    for loader, state in zip(loaders, saved.states, strict=False):
        # A stream that has run out starts over by itself. Given its last state, it might stay at its end.
        if length(loader) is None and (saved.looks_ahead or saved.is_exhausted):
            continue
        assert has_state(loader)
        carried.append((loader, state))
    return carried


def to_end_of_epoch(saved: Bookmark, loaders: Sequence[Loader], device: torch.device) -> None:
    """Puts the loaders as the saved epoch has left them. The global generators stay as they are."""
    random_state = RandomState(device)
    for loader, state in carried_states(saved, loaders):
        loader.load_state_dict(state)
        batches = iter(loader)
        if is_stream(loader):
            # A stream may start over only when it runs out, so the fetch that found its end is made too.
            fetches = saved.done + int(saved.is_exhausted) - saved.fetches_in_states
        else:
            # A sampler takes up its state only at a fetch.
            fetches = max(1, saved.done + 1 - saved.fetches_in_states)
        for _ in range(fetches):
            next(batches, None)
    seeding.restore_seed_sources(loaders, saved.at_end)
    random_state.restore()


class Refetcher:
    """Opens the saved epoch again, and makes each batch from the random state that first made it."""

    def __init__(self, saved: Bookmark, recorder: Recorder, open_loaders: Open, skipped: int = 0) -> None:
        """`open_loaders` leaves out the first `skipped` batches."""
        self._saved = saved
        self._recorder = recorder
        self._has_order = saved.loader_states is not None
        seeding.restore_seed_sources(recorder.loaders, saved.at_start)
        restore_random(saved.before_fetch[OPENING], recorder.device)
        recorder.begin()
        self.batches = open_loaders()
        recorder.count = skipped

    def fetch_until(self, last: int) -> Iterator[object]:
        """Yields the batches up to that number, or fewer if the loaders run out."""
        recorder = self._recorder
        while recorder.count < last:
            number = recorder.count + 1
            if not self._has_order:
                # This fetch draws the order, as the epoch's first did, even if it comes after a skip.
                number = 1
                self._has_order = True
            if number in self._saved.before_fetch:
                restore_random(self._saved.before_fetch[number], recorder.device)
            try:
                yield recorder.fetch(self.batches)
            except StopIteration:
                return

    def drop_done_batches(self) -> Iterator[object]:
        """Returns the rest of the epoch."""
        for _ in self.fetch_until(self._saved.done):
            pass
        return self.batches


def from_second_batch(saved: Bookmark, recorder: Recorder) -> Iterator[object]:
    """The saved epoch from its second batch on, for a loop that passes over those that are done."""
    refetcher = Refetcher(saved, recorder, recorder.source.open_loaders)

    def done_batches() -> Iterator[object]:
        yield from islice(refetcher.fetch_until(saved.done), 1, None)
        restore_random(saved.random, recorder.device)

    return chain(done_batches(), recorder.recording(refetcher.batches))


def by_states(saved: Bookmark, recorder: Recorder) -> RestOfEpoch | None:
    """The rest of the epoch, from stateful loaders. None if they may have drawn another order."""
    loaders = recorder.loaders
    if saved.is_exhausted or all(length(loader) == saved.done for loader in loaders):
        to_end_of_epoch(saved, loaders, recorder.device)
        recorder.count = saved.done
        return RestOfEpoch(iter(()))

    unordered = []
    if not saved.looks_ahead:
        unordered = [loader for loader in loaders if stateful_order.state_may_lack_order(loader)]

    def open_from_states() -> Iterator[object]:
        for loader, state in zip(loaders, saved.states, strict=True):
            assert has_state(loader)
            loader.load_state_dict(state)
        with seeding.seeding_from_a_copy(loaders):
            if saved.looks_ahead:
                # Opening may make the next batch.
                restore_random(saved.before_fetch[saved.done], recorder.device)
            batches = recorder.source.open_loaders()
            for loader in unordered:
                stateful_order.draw_order_now(loader)
        if any(seeding.opens_at_first_fetch(loader) for loader in loaders):
            return seeding.with_first_fetch_seeded_from_a_copy(loaders, batches)
        return batches

    skipped = min(saved.fetches_in_states, saved.done)
    batches = Refetcher(saved, recorder, open_from_states, skipped).drop_done_batches()
    if unordered and recorder.has_drawn():
        return None
    return RestOfEpoch(batches, [restored(batch) for batch in saved.ahead])


def has_arrived(saved: Bookmark, recorder: Recorder) -> bool:
    """Whether the last batch that is done was the same again, as far as that can be told."""
    if recorder.count != saved.done:
        return False
    digest = recorder.digest(saved.done)
    return digest is None or saved.digest is None or digest == saved.digest
