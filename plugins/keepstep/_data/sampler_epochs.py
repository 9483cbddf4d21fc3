"""The epoch's number that a script has passed to its sampler's `set_epoch`.

The sampler alone cannot show it: one that has never been given a number has the epoch 0 too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from weakref import WeakValueDictionary

from torch.utils.data import DistributedSampler

from keepstep._data.loaders import Loader, sampler_shuffling_by_epoch
from keepstep._patching import wrapped


class SamplerEpochs:
    """Notes which DistributedSamplers have had `set_epoch` called, while it is `watching`."""

    def __init__(self) -> None:
        # They are kept by their ids, since a subclass need not be hashable.
        self._numbered: WeakValueDictionary[int, DistributedSampler[object]] = WeakValueDictionary()

    def watching(self) -> AbstractContextManager[None]:
        return wrapped(DistributedSampler, "set_epoch", self._set_epoch)

    def _set_epoch(
        self, original: Callable[..., None], sampler: DistributedSampler[object], epoch: int
    ) -> None:
        original(sampler, epoch)
        self._numbered[id(sampler)] = sampler

    def of(self, loader: Loader) -> int | None:
        """None unless the script has given a number to the sampler that shuffles the loader."""
        sampler = sampler_shuffling_by_epoch(loader)
        if sampler is None or id(sampler) not in self._numbered:
            return None
        return int(sampler.epoch)
