"""Buffers and random state, kept so that an abandoned attempt can be redone from the same start."""

import random
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from keepstep._distributed.failures import is_out_of_memory
from keepstep._errors import BatchError
from keepstep._tensors import are_equal, checksum, is_plain, version

_FIRST_RECHECK = 64  # snapshots. Each wait is twice the last, since a check syncs the device.
_LARGE = 4096  # elements. Smaller buffers are cheaper to copy than to reason about.


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        self._numpy = sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None
        self._accelerator = (
            None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        )

    def restore(self, unless_equal_to: "RandomState | None" = None) -> None:
        other: Any = unless_equal_to
        if other is None or self._python != other._python:
            random.setstate(self._python)
        if other is None or not torch.equal(self._torch, other._torch):
            torch.set_rng_state(self._torch)
        if self._numpy and (other is None or repr(self._numpy) != repr(other._numpy)):
            sys.modules["numpy.random"].set_state(self._numpy)
        if self._accelerator is not None and (
            other is None or not torch.equal(self._accelerator, other._accelerator)
        ):
            torch.get_device_module(self._device).set_rng_state(self._accelerator, self._device)


class _Copy(NamedTuple):
    buffer: Tensor
    values: Tensor
    version: int
    is_constant: bool

    def is_outdated(self) -> bool:
        """Whether a buffer that was taken for constant has changed. Syncs the device."""
        return self.is_constant and not are_equal(self.values, self.buffer.cpu())


class Mark(NamedTuple):
    """The end of a batch. What differs from it at the next one's start was done between the two."""

    random: RandomState
    versions: dict[int, int]
    witnesses: dict[int, Tensor]


class _Suspect(NamedTuple):
    """A buffer that may have changed between two batches. Only a retry can afford the sync to find out."""

    owner: nn.Module
    name: str
    before: Tensor
    after: Tensor


class Recorder:
    """Takes snapshots. A large buffer that a batch leaves unchanged is copied once, to the host."""

    def __init__(self, device: torch.device, changing: set[int]) -> None:
        """Training and evaluation each have a recorder, and tell each other which buffers are `changing`."""
        self._device, self._changing = device, changing
        self._large: dict[int, _Copy] = {}
        self._count, self._recheck_at = 0, _FIRST_RECHECK

    def mark(self, owners: Sequence[nn.Module]) -> Mark:
        buffers = [buffer for owner in owners for buffer in owner._buffers.values() if buffer is not None]
        witnesses = {id(buffer): _witness(buffer) for buffer in buffers if self._needs_witness(buffer)}
        return Mark(RandomState(self._device), {id(buffer): version(buffer) for buffer in buffers}, witnesses)

    def _needs_witness(self, buffer: Tensor) -> bool:
        known = self._large.get(id(buffer))  # `verify` looks after a constant one
        return is_plain(buffer) and not (known and known.is_constant)

    def snapshot(self, owners: Sequence[nn.Module], since: Mark | None) -> "Snapshot":
        """With `since`, records only what has changed after that mark."""
        slots: list[tuple[nn.Module, str, _Copy | None]] = []
        large, suspects = {}, []
        self._count += 1
        if self._count == self._recheck_at:
            self._recheck_at *= 2
            self._changing |= {key for key, copy in self._large.items() if copy.is_outdated()}
        for owner in owners:
            for name, buffer in owner._buffers.items():
                if buffer is None or buffer.is_meta:
                    slots.append((owner, name, None))
                elif is_lazy(buffer):  # its first forward fills it, and a retry leaves it so
                    continue
                elif since is None or since.versions.get(id(buffer)) != version(buffer):
                    copy = self._copy(owner, buffer)
                    slots.append((owner, name, copy))
                    if buffer.numel() >= _LARGE:
                        large[id(buffer)] = copy
                elif id(buffer) in since.witnesses:
                    suspects.append(_Suspect(owner, name, since.witnesses[id(buffer)], _witness(buffer)))
        if since is None:
            self._large = large
            self._changing.intersection_update(large)
        return Snapshot(RandomState(self._device), since and since.random, slots, suspects)

    def _copy(self, owner: nn.Module, buffer: Tensor) -> _Copy:
        known = self._large.get(id(buffer))
        # BatchNorm's kernels, and writes through `.data`, leave the version as it was.
        if known and id(buffer) not in self._changing and not hasattr(owner, "track_running_stats"):
            if known.version == version(buffer) and known.is_constant:
                return known
            if known.version == version(buffer) and are_equal(known.values, buffer):
                return known._replace(values=known.values.cpu(), is_constant=True)
            self._changing.add(id(buffer))
        return _Copy(buffer, buffer.detach().clone(), version(buffer), False)


class Snapshot(NamedTuple):
    random: RandomState
    earlier_random: RandomState | None
    slots: list[tuple[nn.Module, str, _Copy | None]]
    suspects: list[_Suspect]

    def restore(self, with_random: bool = True) -> None:
        if with_random:
            self.random.restore(self.earlier_random)
        for owner, name, copy in self.slots:
            if copy is None:
                if self.earlier_random is None and not getattr(_buffer(owner, name), "is_meta", False):
                    owner._buffers[name] = None
                continue
            current = _buffer(owner, name)
            # A cache that has regrown keeps its size: the module may have noted that size elsewhere.
            if current is not None and current.shape != copy.values.shape:
                continue
            owner._buffers[name] = copy.buffer
            if not (copy.is_constant and version(copy.buffer) == copy.version):
                _overwrite(copy.buffer, copy.values)
        for owner, name, before, after in self.suspects:
            buffer = _buffer(owner, name)
            if buffer is None or are_equal(before.cpu(), after.cpu()):
                continue
            if buffer.numel() >= _LARGE:
                raise _untraced(owner, name, "was changed between the batches of one optimizer step,")
            if buffer.shape == after.shape:
                _overwrite(buffer, after)

    def verify(self) -> None:
        """After `restore`. A write that leaves no trace in the version could have come from any batch."""
        for owner, name, copy in self.slots:
            if copy is not None and _buffer(owner, name) is copy.buffer and copy.is_outdated():
                raise _untraced(owner, name, "was constant, and has since been changed")


def _buffer(owner: nn.Module, name: str) -> Tensor | None:
    return dict(owner._buffers.items()).get(name)  # a scripted module's registry has no `get`


def _untraced(owner: nn.Module, name: str, happened: str) -> BatchError:
    return BatchError(
        f"Cannot undo the step: the buffer {type(owner).__name__}.{name} {happened} through .data or a "
        "kernel. Change it directly, under torch.no_grad()."
    )


def _witness(buffer: Tensor) -> Tensor:
    """A copy of a large buffer for each batch of a window could itself exhaust the memory."""

    def take(values: Tensor) -> Tensor:
        return checksum(values, ordered=True) if values.numel() >= _LARGE else values.detach().clone()

    try:
        return take(buffer)
    except Exception as error:  # a mark comes after the ranks' vote, when the step can no longer be redone
        if not is_out_of_memory(error):
            raise
    return take(buffer.cpu())


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    # An expanded view cannot be written to.
    if tensor.layout is not torch.strided or 0 not in tensor.stride():
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.data.copy_(values)
