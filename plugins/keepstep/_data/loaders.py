"""What a data loader keeps from one epoch to the next, besides its dataset."""

import itertools
from collections.abc import Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from keepstep._patching import replaced

# Their loaders, samplers and sequences start over at each `iter`, and give as many items as their length.
_STOCK_PACKAGES = {
    "accelerate",
    "builtins",
    "lightning",
    "lightning_fabric",
    "numpy",
    "pytorch_lightning",
    "torch",
    "torchdata",
    "transformers",
}


def _bare(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)  # inside accelerate's


def has_state(loader: Any) -> bool:
    """Whether it has the protocol of torchdata's StatefulDataLoader."""
    return all(callable(getattr(_bare(loader), name, None)) for name in ("state_dict", "load_state_dict"))


def is_stateful(loader: Any) -> bool:
    """Whether its state tells its place. It lacks the order of a random sampler that Lightning wraps."""
    if not has_state(loader):
        return False
    return not any(hasattr(_wrapped_by(sampler), "generator") for sampler in _with_samplers(loader))


def loaded_state(loader: Any) -> Any:
    """The state that a StatefulDataLoader will take up when it is next opened, if any."""
    return getattr(_bare(loader), "next_iter_state", None)


def _wrapped_by(sampler: object) -> object:
    """The user's sampler, from which Lightning's distributed one draws. None for any other."""
    if isinstance(sampler, DistributedSampler):
        return getattr(sampler.dataset, "_sampler", None)
    return None


def is_stream(loader: Any) -> bool:
    return not isinstance(loader, Sized) or isinstance(getattr(loader, "dataset", None), IterableDataset)


def after(taken: Sequence[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """Like `chain`, but with no call of `iter`, at which an iterator such as Lightning's starts over."""
    return itertools.chain(taken, map(next, itertools.repeat(batches)))


def length(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(loader)
    return None


def layout(loaders: Sequence[Any]) -> list[tuple[Any, ...]]:
    """What must be the same for a count of batches to mean the same place."""
    return [(length(each), str(getattr(each, "batch_size", None)), is_stateful(each)) for each in loaders]


def _with_samplers(loader: Any) -> list[Any]:
    owners = [_bare(loader)]
    for owner in owners:
        inner = [getattr(owner, name, None) for name in ("sampler", "batch_sampler")]
        inner.append(_wrapped_by(owner))
        owners += [each for each in inner if each is not None and all(each is not known for known in owners)]
    return owners


def _package_of(owner: object, method: str) -> str:
    """Where the method is defined. A subclass that only adds a collator, say, is read as its base is."""
    for kind in type(owner).__mro__:
        if method in vars(kind):
            return kind.__module__.partition(".")[0]
    return ""


def _starts_over(owner: object) -> bool:
    if isinstance(owner, Iterator | IterableDataset):
        return False
    return {_package_of(owner, "__iter__"), _package_of(owner, "__len__")} <= _STOCK_PACKAGES


def can_be_read_again(loader: Any) -> bool:
    """Whether it reads by index, through samplers that are known to start over at each `iter`."""
    return not is_stream(loader) and all(map(_starts_over, _with_samplers(loader)))


def why_placeable(loader: Any) -> str:
    """Why other code could have moved its start or cut it short. Empty if that is certain not to be so.

    The batches cannot show it. A stream or sampler that is cut by the count of steps, or is placed at one of
    several equal passes, begins with the very batches that it gave before.
    """
    if is_stream(loader):
        return "it is a stream"
    inside_fabrics = getattr(loader, "_dataloader", loader)
    owners = [loader, *_with_samplers(inside_fabrics)]
    for owner in owners:
        if not _starts_over(owner):
            return f"{type(owner).__name__} has an __iter__ or a __len__ of its own"
    for owner in (*owners, getattr(loader, "dataset", None)):
        if has_state(owner) and not _shows_no_loaded_state(owner):
            return f"{type(owner).__name__} may have been given a state"
    return ""


def _shows_no_loaded_state(owner: object) -> bool:
    """The loader and the distributed sampler of torchdata show a state until they take it up."""
    if _package_of(_bare(owner), "load_state_dict") != "torchdata":
        return False
    return loaded_state(owner) is None and getattr(owner, "next_yielded", None) is None


def state_may_lack_order(loader: Any) -> bool:
    """Whether it is torchdata's, with a sampler of which it keeps only the count of indices.

    Such a loader starts over once it has taken up a state. One with a stateful part of the user's may not.
    """
    if _package_of(_bare(loader), "__iter__") != "torchdata":
        return False
    if is_stream(loader) or length(loader) is None:
        return False
    samplers = _with_samplers(loader)[1:]
    if any(map(has_state, [getattr(loader, "dataset", None), *samplers])):
        return False
    return any(map(_may_draw_globally, samplers))


def draw_order_now(loader: Any) -> None:
    """After `iter` of a StatefulDataLoader that has got a state. No batch is loaded."""
    bare = _bare(loader)
    if bare._iterator is None:
        # accelerate opens it at the first fetch. This opens it now, and the next `iter` takes that up.
        bare.state_dict()
    iterator = bare._iterator
    indices = getattr(iterator, "_sampler_iter", None)
    if isinstance(indices, itertools.islice):
        # This is how it skips in a batch sampler, which therefore has not begun yet.
        iterator._sampler_iter = itertools.chain(list(itertools.islice(indices, 1)), indices)


def start_over(loader: Any) -> None:
    """After `draw_order_now`. The next `iter` does not take up the iterator that is at the saved place."""
    _bare(loader).load_state_dict({})


def _may_draw_globally(sampler: object) -> bool:
    if _package_of(sampler, "__iter__") in ("torchdata", "accelerate"):
        return False
    return getattr(sampler, "generator", False) is None or not _starts_over(sampler)


def draws_its_order(loader: Any) -> bool:
    """Whether a sampler shuffles by a generator, and not by a seed and the epoch."""
    return any(hasattr(sampler, "generator") for sampler in _with_samplers(loader)[1:])


def sampler_shuffling_by_epoch(loader: Any) -> DistributedSampler[Any] | None:
    """Its DistributedSampler, if that shuffles by an epoch that the script alone sets."""
    if _package_of(loader, "__iter__") not in ("torch", "torchdata"):
        # Fabric's and accelerate's loaders replace the epoch by a count of their own, which a resume resets.
        return None
    for sampler in _with_samplers(loader):
        if isinstance(sampler, DistributedSampler) and sampler.shuffle:
            return sampler
    return None


def _generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in _with_samplers(loader))
    return [each for each in found if isinstance(each, torch.Generator)]


@contextmanager
def seeding_aside(loaders: Sequence[Any]) -> Iterator[None]:
    """Has `iter` draw its workers' seed from a copy of the global generator as it is now."""
    with ExitStack() as patches:
        for loader in (each for each in map(_bare, loaders) if getattr(each, "generator", False) is None):
            copy = torch.Generator().set_state(torch.get_rng_state())
            patches.enter_context(replaced(loader, "generator", copy))
        yield


def opens_at_first_fetch(loader: Any) -> bool:
    """After `iter` of a stateful loader. accelerate's opens the one inside it no sooner."""
    return _bare(loader) is not loader and getattr(_bare(loader), "_iterator", False) is None


def opening_with_seeds_aside(loaders: Sequence[Any], batches: Iterator[Any]) -> Iterator[Any]:
    """`seeding_aside` for the first fetch, since the unbroken run has drawn that seed long before."""

    def first() -> Iterator[Any]:
        with seeding_aside(loaders):
            taken = list(itertools.islice(batches, 1))
        yield from taken

    return itertools.chain(first(), batches)


def _has_persistent_workers(loader: Any) -> bool:
    return bool(getattr(_bare(loader), "persistent_workers", False))


def _has_workers(loader: Any) -> bool:
    return _has_persistent_workers(loader) and getattr(_bare(loader), "_iterator", None) is not None


def surroundings(loaders: Sequence[Any]) -> list[tuple[bool, list[torch.Tensor]]]:
    """For each, whether its workers are running, and the states of its own generators."""
    return [(_has_workers(each), [one.get_state() for one in _generators(each)]) for each in loaders]


class _Gate:
    """Stands for a sampler in an iterator that outlives its first pass, which gets no index."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.is_open = False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("sampler"), name)

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.sampler if self.is_open else ())


def _start_workers(loader: Any) -> None:
    """They fetch ahead at once. So they get nothing to fetch, unless it can be read again."""
    if can_be_read_again(loader) or not isinstance(loader, DataLoader):
        iter(loader)
        return
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    gate = _Gate(getattr(loader, name))
    # DataLoader does not let the attribute be set.
    vars(loader)[name] = gate
    try:
        iter(loader)
    finally:
        vars(loader)[name] = gate.sampler
        gate.is_open = True


def restore_surroundings(loaders: Sequence[Any], saved: Sequence[tuple[bool, list[torch.Tensor]]]) -> None:
    """Starting workers draws a seed, so persistent ones must have been started just if they had been then."""
    for loader, (had_workers, states) in zip(loaders, saved, strict=True):
        if had_workers and not _has_workers(loader):
            _start_workers(_bare(loader))
        elif _has_workers(loader) and not had_workers:
            _bare(loader)._iterator = None
        for generator, state in zip(_generators(loader), states, strict=False):
            generator.set_state(state)
