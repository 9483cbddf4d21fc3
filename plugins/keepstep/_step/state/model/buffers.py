"""Copies of a model's buffers, from which a retry or a failed step puts them back."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from keepstep._distributed import LateValues, late
from keepstep._errors import BatchError
from keepstep._step.state.values.arrays import SMALL
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._tensors import are_equal, is_plain, ordered_checksum, overwrite, version

# A rank copies at most so much of the large buffers that have not changed. GPTQ and AWQ keep weights in such.
CONSTANT_BYTES = 2**29

# The id of a module, and the name of its buffer.
BufferKey = tuple[int, str]


class Check(enum.Enum):
    """Says when the constant buffers are read, to find a write that has left their versions as they were."""

    NONE = enum.auto()
    # A device's answer is read at the next snapshot, so this does not sync.
    LATE = enum.auto()
    NOW = enum.auto()


class SavedBuffer(NamedTuple):
    """One buffer as it was."""

    owner: nn.Module
    name: str
    buffer: Tensor
    shape: torch.Size
    version: int
    # A constant buffer past the limit has no copy.
    copy: HostCopy | None
    # This is False if the copy is an older one, of a buffer that is taken for constant.
    is_certain: bool = True
    # Only a constant buffer has a checksum.
    checksum: LateValues | None = None

    @property
    def label(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"

    def current(self) -> Tensor | None:
        # A scripted module's registry has no `get`.
        return dict(self.owner._buffers.items()).get(self.name)

    def _has_regrown(self) -> bool:
        current = self.current()
        return current is not None and current.shape != self.shape

    def has_changed(self) -> bool:
        """It may sync the device."""
        current = self.current()
        if current is None or self._has_regrown():
            return False
        if self.copy and self.is_certain and is_plain(self.buffer.detach()):
            return not self.copy.equals(current)
        return current is not self.buffer or version(current) != self.version

    def is_same_as(self, other: "SavedBuffer") -> bool:
        """Returns whether the buffer had the same values in both snapshots."""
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
        """Raises BatchError if `restore` has not brought back the saved values.

        A write that has left the version as it was could have come from any batch, so it cannot be undone.
        """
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
        """Where the buffer was finite and no longer is, it gets its old values. This syncs the device."""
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
    # This has yet to be compared with the first.
    latest_checksum: LateValues | None = None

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
        # A large buffer that has changed has None here.
        self._constants: dict[BufferKey, _Constant | None] = {}
        self._room = CONSTANT_BYTES

    def may_change(self, owner: nn.Module, name: str) -> bool:
        """Returns False for a large buffer that has been constant so far."""
        return self._constants.get((id(owner), name)) is None

    def save(self, owner: nn.Module, name: str, buffer: Tensor, check: Check) -> SavedBuffer:
        key = (id(owner), name)
        if buffer.numel() > SMALL and key not in self._constants:
            first = self._first_copy(owner, name, buffer)
            self._constants[key] = _Constant(first)
            return first
        constant = self._constants.get(key)
        if constant:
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
        checksum = None
        if is_plain(buffer.detach()):
            checksum = LateValues(ordered_checksum(buffer))
        is_certain = copy is not None
        return SavedBuffer(owner, name, buffer, buffer.shape, version(buffer), copy, is_certain, checksum)
