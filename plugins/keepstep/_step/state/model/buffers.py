"""Copies of a model's buffers, from which a retry or a failed step puts them back."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from keepstep._distributed import LateValues, late
from keepstep._errors import BatchError
from keepstep._step.state.model.attributes import Key
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._tensors import are_equal, is_plain, ordered_checksum, overwrite, version

# The most that a rank keeps of large buffers that have not changed. GPTQ and AWQ keep all weights in such.
CONSTANT_BYTES = 2**29


class Check(enum.Enum):
    """Whether the values of the constant buffers are looked at, for a write that leaves no version behind."""

    NONE = enum.auto()
    LATE = enum.auto()  # a device's answer is read at the next save, with no sync
    NOW = enum.auto()


class SavedBuffer(NamedTuple):
    owner: nn.Module
    name: str
    buffer: Tensor
    shape: torch.Size
    version: int
    copy: HostCopy | None  # None for a constant past the limit
    is_certain: bool = True  # False for an older copy of a buffer that is taken for constant
    checksum: LateValues | None = None  # of a constant

    @property
    def label(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"

    def current(self) -> Tensor | None:
        return dict(self.owner._buffers.items()).get(self.name)  # a scripted module's registry has no `get`

    def _has_regrown(self) -> bool:
        current = self.current()
        return current is not None and current.shape != self.shape

    def has_moved(self) -> bool:
        current = self.current()
        if current is None or self._has_regrown():
            return False
        if self.copy and self.is_certain and is_plain(self.buffer.detach()):
            return not self.copy.equals(current)
        return current is not self.buffer or version(current) != self.version

    def is_same_as(self, other: "SavedBuffer") -> bool:
        if self.copy and other.copy and self.copy is not other.copy:
            return are_equal(other.copy.values, self.copy.values)
        return self.copy is other.copy

    def restore(self) -> None:
        # A cache that has regrown keeps its size, because the module may have noted that size elsewhere.
        if self._has_regrown():
            return
        self.owner._buffers[self.name] = self.buffer
        if self.copy and (self.is_certain or version(self.buffer) != self.version):
            self.copy.write_to(self.buffer)

    def verify(self) -> None:
        """After `restore`. A write that has left the version as it was could have come from any batch."""
        if self.is_certain:
            return
        if self.copy and not self.copy.equals(self.buffer):
            raise BatchError(
                f"Cannot undo the step: the buffer {self.label} was constant, and has since been changed "
                "through .data or a kernel. Change it directly, under no_grad()."
            )
        if not self.copy and self._has_other_values():
            raise BatchError(
                f"Cannot undo the step: it has changed the buffer {self.label}, of which there is no copy. "
                f"Large buffers that have not changed so far are copied up to {CONSTANT_BYTES >> 20} MiB."
            )

    def _has_other_values(self) -> bool:
        if version(self.buffer) != self.version:
            return True
        return self.checksum is not None and self.checksum.read() != ordered_checksum(self.buffer).item()

    def undo_non_finite(self) -> None:
        """Where the buffer was finite and no longer is, it gets its old values. Syncs the device."""
        current = self.current()
        if current is None or self.copy is None or self._has_regrown():
            return
        if not (is_plain(current) and current.is_floating_point() and current.element_size() > 1):
            return
        is_finite = current.isfinite()
        if not is_finite.all():
            before = self.copy.values.to(current.device)
            overwrite(current, torch.where(before.isfinite() & ~is_finite, before, current))


@dataclass
class _Constant:
    """A large buffer that has not been seen to change."""

    first: SavedBuffer
    latest_checksum: LateValues | None = None  # which has yet to be compared

    def has_changed(self, buffer: Tensor, check: Check) -> bool:
        first = self.first
        if buffer is not first.buffer or version(buffer) != first.version:
            return True
        if first.checksum is None:
            return False
        answers = []
        if self.latest_checksum:
            answers.append(self.latest_checksum.read())
            self.latest_checksum = None
        if check is Check.LATE and late.runs_ahead(buffer.device):
            self.latest_checksum = LateValues(ordered_checksum(buffer))
        elif check is not Check.NONE:
            answers.append(ordered_checksum(buffer).item())
        return any(answer != first.checksum.read() for answer in answers)


class BufferCopier:
    """Copies each buffer to the host for every batch. A large one is copied once, until it changes."""

    def __init__(self) -> None:
        self._constants: dict[Key, _Constant | None] = {}  # None for one that has changed
        self._room = CONSTANT_BYTES

    def may_change(self, owner: nn.Module, name: str) -> bool:
        """False for a large buffer that has been constant so far."""
        return self._constants.get((id(owner), name)) is None

    def save(self, owner: nn.Module, name: str, buffer: Tensor, check: Check) -> SavedBuffer:
        key = id(owner), name
        if buffer.numel() > SMALL and key not in self._constants:
            first = self._first_copy(owner, name, buffer)
            self._constants[key] = _Constant(first)
            return first
        if constant := self._constants.get(key):
            if not constant.has_changed(buffer, check):
                return constant.first._replace(is_certain=False)
            self._constants[key] = None
        return SavedBuffer(owner, name, buffer, buffer.shape, version(buffer), HostCopy(buffer))

    def _first_copy(self, owner: nn.Module, name: str, buffer: Tensor) -> SavedBuffer:
        size = buffer.numel() * buffer.element_size()
        copy = None
        if size <= self._room:
            self._room -= size
            copy = HostCopy(buffer, is_lasting=True)
        total = LateValues(ordered_checksum(buffer)) if is_plain(buffer.detach()) else None
        return SavedBuffer(owner, name, buffer, buffer.shape, version(buffer), copy, copy is not None, total)
