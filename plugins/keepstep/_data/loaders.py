"""What can be told of a data loader without reading it."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Protocol, TypeGuard

import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset

Loader = Iterable[object]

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


class StatefulLoader(Protocol):
    """The protocol of torchdata's StatefulDataLoader."""

    def __iter__(self) -> Iterator[object]: ...
    def state_dict(self) -> object: ...
    def load_state_dict(self, state: object) -> None: ...


def base_loader(loader: object) -> object:
    """The loader inside accelerate's or Fabric's wrapper, or else the loader itself."""
    if is_fabrics(loader):
        return getattr(loader, "_dataloader", loader)
    return getattr(loader, "base_dataloader", loader)


def is_fabrics(loader: object) -> bool:
    return type(loader).__name__ == "_FabricDataLoader"


def _wrapped_sampler(sampler: object) -> object:
    """The user's sampler, from which Lightning's distributed one draws. None for any other."""
    if isinstance(sampler, DistributedSampler):
        return getattr(sampler.dataset, "_sampler", None)
    return None


def loader_and_samplers(loader: object) -> list[object]:
    """The base loader first, and then each sampler that it draws from, however deeply they are nested."""
    found = [base_loader(loader)]
    for owner in found:
        sampler = getattr(owner, "sampler", None)
        batch_sampler = getattr(owner, "batch_sampler", None)
        for inner in (sampler, batch_sampler, _wrapped_sampler(owner)):
            if inner is not None and all(inner is not known for known in found):
                found.append(inner)
    return found


def samplers_of(loader: object) -> list[object]:
    return loader_and_samplers(loader)[1:]


def package_of(owner: object, method: str) -> str:
    """Where the method is defined. A subclass that only adds a collator, say, is read as its base is."""
    for kind in type(owner).__mro__:
        if method in vars(kind):
            return kind.__module__.partition(".")[0]
    return ""


def length(loader: object) -> int | None:
    if not isinstance(loader, Sized):
        return None
    try:
        return len(loader)
    except (TypeError, NotImplementedError):  # A DataLoader has `__len__` even if its stream has none.
        return None


def is_stream(loader: object) -> bool:
    return not isinstance(loader, Sized) or isinstance(getattr(loader, "dataset", None), IterableDataset)


def has_sure_length(loader: object) -> bool:
    """A stream may have a length, and yet give fewer or more batches."""
    return not is_stream(loader) and not isinstance(loader, IterableDataset)


def has_state(loader: object) -> TypeGuard[StatefulLoader]:
    """Fabric's wrapper never has, since it does not pass those methods on."""
    base = base_loader(loader)
    if is_fabrics(loader):
        return False
    return callable(getattr(base, "state_dict", None)) and callable(getattr(base, "load_state_dict", None))


def is_stateful(loader: object) -> TypeGuard[StatefulLoader]:
    """Whether its state tells its place. It lacks the order of a random sampler that Lightning wraps."""
    if not has_state(loader):
        return False
    return not any(hasattr(_wrapped_sampler(owner), "generator") for owner in loader_and_samplers(loader))


def are_stateful(loaders: Sequence[Loader]) -> bool:
    return all(is_stateful(loader) for loader in loaders)


def have_states(loaders: Sequence[Loader]) -> bool:
    """Whether all have `state_dict` and `load_state_dict`, even if a state does not tell the place."""
    return all(has_state(loader) for loader in loaders)


def batches_behind(loader: object) -> int:
    """How many batches a loader's state lacks of those that the loader has given.

    Earlier releases of accelerate take one off for each other rank, although each rank reads its own.
    """
    shard = next((kind for kind in type(loader).__mro__ if kind.__name__ == "DataLoaderShard"), None)
    if shard is None or "adjust_state_dict_for_prefetch" in vars(shard) or not dist.is_initialized():
        return 0
    state = getattr(loader, "dl_state_dict", {})
    if "_num_yielded" not in state or state.get("_iterator_finished"):
        return 0
    return dist.get_world_size() - 1


def loaded_state(loader: object) -> object:
    """The state that a StatefulDataLoader will take up when it is next opened, or None."""
    return getattr(base_loader(loader), "next_iter_state", None)


def layout(loader: Loader) -> tuple[int | None, str, bool]:
    """What must be the same for a count of batches to mean the same place."""
    return length(loader), str(getattr(loader, "batch_size", None)), is_stateful(loader)


def starts_over(owner: object) -> bool:
    """Whether a loader or a sampler is known to give all of its items again at each `iter`."""
    if isinstance(owner, Iterator | IterableDataset):
        return False
    return {package_of(owner, "__iter__"), package_of(owner, "__len__")} <= _STOCK_PACKAGES


def can_be_read_again(loader: object) -> bool:
    """Whether it reads by index, through samplers that are known to start over at each `iter`."""
    if is_stream(loader):
        return False
    return all(starts_over(owner) for owner in loader_and_samplers(loader))


def why_placeable(loader: Loader) -> str:
    """Why other code could have moved its start or cut it short. Empty if that is certain not to be so.

    The batches cannot show it. A stream or sampler that is cut by the count of steps, or is placed at one of
    several equal passes, begins with the very batches that it gave before.
    """
    if is_stream(loader):
        return "it is a stream"
    owners = [loader, *loader_and_samplers(loader)]
    for owner in owners:
        if not starts_over(owner):
            return f"{type(owner).__name__} has an __iter__ or a __len__ of its own"
    for owner in (*owners, getattr(loader, "dataset", None)):
        if has_state(owner) and not _shows_no_loaded_state(owner):
            return f"{type(owner).__name__} may have been given a state"
    return ""


def _shows_no_loaded_state(owner: object) -> bool:
    """The loader and the distributed sampler of torchdata show a state until they take it up."""
    if package_of(base_loader(owner), "load_state_dict") != "torchdata":
        return False
    return loaded_state(owner) is None and getattr(owner, "next_yielded", None) is None


def draws_its_order(loader: Loader) -> bool:
    """Whether a sampler shuffles by a generator, and not by a seed and the epoch."""
    return any(hasattr(sampler, "generator") for sampler in samplers_of(loader))


def sampler_shuffling_by_epoch(loader: Loader) -> DistributedSampler[object] | None:
    """Its DistributedSampler, if that shuffles by an epoch that the script alone sets."""
    if package_of(loader, "__iter__") not in ("torch", "torchdata"):
        # Fabric's and accelerate's loaders replace the epoch by a count of their own, which a resume resets.
        return None
    for owner in loader_and_samplers(loader):
        if isinstance(owner, DistributedSampler) and owner.shuffle:
            return owner
    return None
