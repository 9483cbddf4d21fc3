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


def _accelerator_states(own: torch.device) -> dict[torch.device, Tensor]:
    """Of every device, since a model may span several. A generator is on the host, and needs no context."""
    kind = own.type
    if kind == "cpu" and torch.cuda.is_initialized():
        kind = "cuda"
    if kind == "cpu":
        return {}
    module = torch.get_device_module(kind)
    devices = [torch.device(kind, index) for index in range(module.device_count())]
    return {device: module.get_rng_state(device) for device in devices}


def _as_text(words: Sequence[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).hex()


def _as_words(stored: str | Sequence[int]) -> tuple[int, ...]:
    """Older bookmarks have the numbers themselves."""
    if isinstance(stored, str):
        return struct.unpack(f"<{len(stored) // 8}I", bytes.fromhex(stored))
    return tuple(stored)


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python = random.getstate()
        self._torch = torch.get_rng_state()
        self._numpy = sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None
        self._accelerators = _accelerator_states(device)

    def differences(self, other: "RandomState") -> set[str]:
        """The generators whose state is not that in `other`."""
        numpy = [each and (each[1].tobytes(), *each[2:]) for each in (self._numpy, other._numpy)]
        devices = self._accelerators.keys() & other._accelerators.keys()
        is_same = [
            self._python == other._python,
            numpy[0] == numpy[1],
            torch.equal(self._torch, other._torch),
            all(torch.equal(self._accelerators[each], other._accelerators[each]) for each in devices),
        ]
        return {name for name, same in zip(GENERATORS, is_same, strict=True) if not same}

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

    def _own_accelerator(self) -> torch.device:
        """As a key of `_accelerators`. A device with no index is the current one."""
        device = self._device
        if device.index is not None or device.type == "cpu" or len(self._accelerators) <= 1:
            return torch.device(device.type, device.index or 0)
        return torch.device(device.type, torch.get_device_module(device).current_device())

    def plain(self) -> list[Any]:
        """In types that load with `weights_only`.

        The job's own device stands apart from the list of all, since a resumed rank may get another index.
        """
        # Torch saves and loads one text far faster than hundreds of numbers.
        python = self._python[0], _as_text(self._python[1]), self._python[2]
        numpy = self._numpy and (self._numpy[0], _as_text(self._numpy[1].tolist()), *self._numpy[2:])
        own = self._accelerators.get(self._own_accelerator())
        return [python, self._torch, numpy, own, *self._accelerators.values()]

    @classmethod
    def from_plain(cls, values: list[Any], device: torch.device) -> "RandomState":
        state = cls(device)
        python, state._torch, numpy, own, *everyones = values
        state._python = python[0], _as_words(python[1]), python[2]
        state._numpy = numpy and (numpy[0], _as_words(numpy[1]), *numpy[2:])
        state._accelerators = dict(zip(state._accelerators, everyones, strict=False))
        if own is not None:
            state._accelerators[state._own_accelerator()] = own
        if state._numpy:
            importlib.import_module("numpy.random")
        return state
