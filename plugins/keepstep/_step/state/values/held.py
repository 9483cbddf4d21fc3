"""Large attributes that a step replaces, such as its latest logits, must not keep device memory alive."""

import weakref

from torch import Tensor

from keepstep._step.state.values.host_copies import HostCopy
from keepstep._tensors import version


class Replaceable:
    """Stands for a tensor. If that has been freed or written to when it is needed, a copy brings it back."""

    def __init__(self, tensor: Tensor) -> None:
        self.version = version(tensor)
        self._tensor = weakref.ref(tensor)
        self._device = tensor.device
        self._copy = HostCopy(tensor)

    def stands_for(self, value: object) -> bool:
        return value is not None and self._tensor() is value

    def tensor(self) -> Tensor:
        tensor = self._tensor()
        if tensor is None:
            tensor = self._copy.values.to(self._device, copy=True)
            self._tensor = weakref.ref(tensor)
        elif version(tensor) != self.version:
            self._copy.write_to(tensor)
        self.version = version(tensor)
        return tensor


class ReplacedTensors:
    """Follows each attribute from one save to the next. A tensor that stays is never copied."""

    def __init__(self) -> None:
        self._latest: dict[object, Replaceable | weakref.ref[Tensor]] = {}

    def hold(self, key: object, tensor: Tensor) -> Tensor | Replaceable:
        latest = self._latest.get(key)
        if isinstance(latest, Replaceable) and latest.stands_for(tensor):
            if latest.version == version(tensor):
                return latest
        elif latest is not None and (isinstance(latest, Replaceable) or latest() is not tensor):
            replaceable = self._latest[key] = Replaceable(tensor)
            return replaceable
        # It has not been seen to be replaced, or is written to in place.
        self._latest[key] = weakref.ref(tensor)
        return tensor
