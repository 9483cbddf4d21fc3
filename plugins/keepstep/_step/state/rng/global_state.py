"""The state of the process's global random generators."""

import importlib
import random
import struct
import sys
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

GENERATORS = ("python", "numpy", "torch", "accelerator")

# The states of Python's and of NumPy's generator are tuples whose second item is a long run of 32-bit words.
_WordState = tuple[Any, ...]


def _accelerator_states(own: torch.device) -> dict[torch.device, Tensor]:
    """Every device is read, since a model may span several. That needs no context on any of them."""
    device_type = own.type
    if device_type == "cpu" and torch.cuda.is_initialized():
        device_type = "cuda"
    if device_type == "cpu":
        return {}
    module = torch.get_device_module(device_type)
    devices = [torch.device(device_type, index) for index in range(module.device_count())]
    return {device: module.get_rng_state(device) for device in devices}


def _packed(state: _WordState) -> _WordState:
    """Torch saves and loads one text far faster than hundreds of numbers."""
    head, words, *tail = state
    if not isinstance(words, Sequence):
        words = words.tolist()
    text = struct.pack(f"<{len(words)}I", *words).hex()
    return (head, text, *tail)


def _unpacked(state: _WordState) -> _WordState:
    head, words, *tail = state
    # Older bookmarks have the numbers themselves.
    if isinstance(words, str):
        words = struct.unpack(f"<{len(words) // 8}I", bytes.fromhex(words))
    return (head, tuple(words), *tail)


def _comparable(numpy_state: _WordState | None) -> _WordState | None:
    if numpy_state is None:
        return None
    _, words, *tail = numpy_state
    return (words.tobytes(), *tail)


class RandomState:
    """A snapshot of all the `GENERATORS`. Taking it does not sync the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python: _WordState = random.getstate()
        self._torch = torch.get_rng_state()
        # A job that has not imported NumPy draws nothing from it.
        self._numpy: _WordState | None = None
        if "numpy.random" in sys.modules:
            self._numpy = sys.modules["numpy.random"].get_state()
        self._accelerators = _accelerator_states(device)

    def differences(self, other: "RandomState") -> set[str]:
        """Returns the generators whose state is not that in `other`."""
        found = set()
        if self._python != other._python:
            found.add("python")
        if _comparable(self._numpy) != _comparable(other._numpy):
            found.add("numpy")
        if not torch.equal(self._torch, other._torch):
            found.add("torch")
        for device in self._accelerators.keys() & other._accelerators.keys():
            if not torch.equal(self._accelerators[device], other._accelerators[device]):
                found.add("accelerator")
        return found

    def restore(self, generators: Container[str] = GENERATORS) -> None:
        if "python" in generators:
            random.setstate(self._python)
        if "torch" in generators:
            torch.set_rng_state(self._torch)
        if self._numpy and "numpy" in generators:
            sys.modules["numpy.random"].set_state(self._numpy)
        if "accelerator" in generators:
            for device, state in self._accelerators.items():
                torch.get_device_module(device).set_rng_state(state, device)

    def plain(self) -> list[Any]:
        """Returns the state in types that load with `weights_only`. Checkpoints store this very layout.

        The job's own device stands apart from the list of all, since a resumed rank may get another index.
        """
        numpy = None
        if self._numpy:
            numpy = _packed(self._numpy)
        own = self._accelerators.get(self._own_accelerator())
        return [_packed(self._python), self._torch, numpy, own, *self._accelerators.values()]

    @classmethod
    def from_plain(cls, values: list[Any], device: torch.device) -> "RandomState":
        python, of_torch, numpy, own, *of_all_devices = values
        state = cls(device)
        state._python = _unpacked(python)
        state._torch = of_torch
        state._numpy = None
        if numpy:
            importlib.import_module("numpy.random")
            state._numpy = _unpacked(numpy)
        state._accelerators = dict(zip(state._accelerators, of_all_devices, strict=False))
        if own is not None:
            state._accelerators[state._own_accelerator()] = own
        return state

    def _own_accelerator(self) -> torch.device:
        """Returns the job's device as a key of `_accelerators`. A device with no index is the current one."""
        device = self._device
        if device.index is not None:
            return device
        if device.type == "cpu" or len(self._accelerators) <= 1:
            return torch.device(device.type, 0)
        return torch.device(device.type, torch.get_device_module(device).current_device())
