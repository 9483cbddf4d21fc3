"""Brings new loaders to the place of a bookmark. No communication, but for the loaders' own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from keepstep._guards.exact_resume import loaders as about
from keepstep._guards.exact_resume.bookmark import ITER, Bookmark
from keepstep._guards.exact_resume.reading import Reading
from keepstep._step.random_state import RandomState


def restore_random(state: list[Any], device: torch.device) -> None:
    RandomState.from_plain(state, device).restore()


def to_end_of_epoch(saved: Bookmark, loaders: Sequence[Any], device: torch.device) -> None:
    """Puts the loaders as the epoch has left them. The global generators stay as they are."""
    now = RandomState(device)
    place, states = saved.loader_states or (0, [])
    for loader, state in zip(loaders, states, strict=False):
        # A stream that has run out starts over by itself. Given its last state, it might stay at its end.
        if about.length(loader) is None and (saved.looks_ahead or saved.is_exhausted):
            continue
        loader.load_state_dict(state)
        batches = iter(loader)
        # A sampler takes up its state only at a fetch, and a stream may start over when it runs out.
        for _ in range(saved.done - place + (saved.is_exhausted or not about.is_stream(loader))):
            next(batches, None)
    about.restore_surroundings(loaders, saved.at_end)
    now.restore()


def to_place(
    saved: Bookmark, reading: Reading, start: Callable[[], Iterator[Any]], skipped: int
) -> Iterator[Any]:
    """The rest of the epoch. `start` is the trainer's `iter`, whose first `skipped` batches are left out."""
    loaders, device = reading.loaders, reading.device
    is_at_end = all(about.length(each) == saved.done for each in loaders)
    if saved.is_exhausted or (saved.loader_states and is_at_end):
        restore_random(saved.random, device)
        to_end_of_epoch(saved, loaders, device)
        reading.count = saved.done
        return iter(())
    about.restore_surroundings(loaders, saved.at_start)
    restore_random(saved.before_fetch[ITER], device)
    reading.begin()
    batches, reading.count = _from_states(saved, reading, start) if saved.loader_states else start(), skipped
    with suppress(StopIteration):
        for number in range(skipped + 1, saved.done + 1):
            is_first = number == skipped + 1 and not saved.loader_states  # which may draw the order
            if state := saved.before_fetch.get(1 if is_first else number):
                restore_random(state, device)
            reading.fetch(batches)
    restore_random(saved.random, device)
    return batches


def _from_states(saved: Bookmark, reading: Reading, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    assert saved.loader_states is not None
    for loader, state in zip(reading.loaders, saved.loader_states[1], strict=True):
        loader.load_state_dict(state)
    with about.seeding_aside(reading.loaders):
        if saved.looks_ahead:  # `start` makes the next batch
            restore_random(saved.before_fetch[saved.done], reading.device)
        return start()


def has_arrived(saved: Bookmark, reading: Reading) -> bool:
    """Whether the last batch was the same again, as far as that can be told."""
    digest = reading.digest(saved.done)
    return reading.count == saved.done and (None in (digest, saved.digest) or digest == saved.digest)
