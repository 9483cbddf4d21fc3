"""What decides a loader's seeds besides the global random state: its own generators, and its workers.

A DataLoader draws one seed whenever it starts workers. Persistent workers start only once, so a resumed run
would draw a seed that the unbroken run does not, and every later random number would differ.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from keepstep._data.loaders import Loader, base_loader, can_be_read_again, loader_and_samplers
from keepstep._patching import replaced

# Whether a loader's persistent workers are running, and the states of its own generators. A bookmark stores
# it, so it is a plain tuple.
SeedSources = tuple[bool, list[Tensor]]


def _generators(loader: Loader) -> list[torch.Generator]:
    found = [getattr(owner, "generator", None) for owner in loader_and_samplers(loader)]
    return [each for each in found if isinstance(each, torch.Generator)]


def _has_running_workers(loader: Loader) -> bool:
    base = base_loader(loader)
    return bool(getattr(base, "persistent_workers", False)) and getattr(base, "_iterator", None) is not None


def seed_sources(loaders: Sequence[Loader]) -> list[SeedSources]:
    found = []
    for loader in loaders:
        states = [generator.get_state() for generator in _generators(loader)]
        found.append((_has_running_workers(loader), states))
    return found


def restore_seed_sources(loaders: Sequence[Loader], saved: Sequence[SeedSources]) -> None:
    for loader, (had_workers, states) in zip(loaders, saved, strict=True):
        if had_workers and not _has_running_workers(loader):
            _start_workers(base_loader(loader))
        elif _has_running_workers(loader) and not had_workers:
            vars(base_loader(loader))["_iterator"] = None
        for generator, state in zip(_generators(loader), states, strict=False):
            generator.set_state(state)


class _EmptyUntilOpened:
    """Stands for a sampler in an iterator that outlives its first epoch, which gets no index."""

    def __init__(self, sampler: Iterable[object]) -> None:
        self.sampler = sampler
        self.is_open = False

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("sampler"), name)

    def __len__(self) -> int:
        if not isinstance(self.sampler, Sized):
            raise TypeError(f"object of type '{type(self.sampler).__name__}' has no len()")
        return len(self.sampler)

    def __iter__(self) -> Iterator[object]:
        if self.is_open:
            return iter(self.sampler)
        return iter(())


def _start_workers(loader: object) -> None:
    """They fetch ahead at once. So they get nothing to fetch, unless it can be read again."""
    assert isinstance(loader, Iterable)
    if can_be_read_again(loader) or not isinstance(loader, DataLoader):
        iter(loader)
        return
    name = "batch_sampler"
    if loader.batch_sampler is None:
        name = "sampler"
    stand_in = _EmptyUntilOpened(getattr(loader, name))
    # DataLoader does not let the attribute be set.
    vars(loader)[name] = stand_in
    try:
        iter(loader)
    finally:
        vars(loader)[name] = stand_in.sampler
        stand_in.is_open = True


@contextmanager
def seeding_from_a_copy(loaders: Sequence[Loader]) -> Iterator[None]:
    """Has `iter` draw its workers' seed from a copy of the global generator, which thus does not move."""
    with ExitStack() as patches:
        for loader in loaders:
            base = base_loader(loader)
            if getattr(base, "generator", False) is None:
                copy = torch.Generator().set_state(torch.get_rng_state())
                patches.enter_context(replaced(base, "generator", copy))
        yield


def opens_at_first_fetch(loader: Loader) -> bool:
    """Call it after `iter` of a stateful loader. accelerate's opens the one inside it no sooner."""
    base = base_loader(loader)
    return base is not loader and getattr(base, "_iterator", False) is None


def with_first_fetch_seeded_from_a_copy(
    loaders: Sequence[Loader], batches: Iterator[object]
) -> Iterator[object]:
    """The unbroken run has drawn that seed long before, so the resumed one must not draw it now."""

    def first() -> Iterator[object]:
        with seeding_from_a_copy(loaders):
            taken = list(itertools.islice(batches, 1))
        yield from taken

    return itertools.chain(first(), batches)
