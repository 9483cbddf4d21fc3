"""The state of the process's global random generators."""

import importlib
import random
import sys
from collections.abc import Container
from typing import Any

import torch

GENERATORS = ("python", "numpy", "torch", "accelerator")


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._python, self._torch, self._device = random.getstate(), torch.get_rng_state(), device
        self._numpy = sys.modules["numpy.random"].get_state() if "numpy.random" in sys.modules else None
        self._module = None if device.type == "cpu" else torch.get_device_module(device)
        self._accelerator: Any = self._module and self._module.get_rng_state(device)

    def differences(self, other: "RandomState") -> set[str]:
        """The generators whose state is not that in `other`."""
        numpy = [each and (each[1].tobytes(), *each[2:]) for each in (self._numpy, other._numpy)]
        is_same = [
            self._python == other._python,
            numpy[0] == numpy[1],
            torch.equal(self._torch, other._torch),
        ]
        is_same += [not self._module or torch.equal(self._accelerator, other._accelerator)]
        return {name for name, same in zip(GENERATORS, is_same, strict=True) if not same}

    def restore(self, generators: Container[str] = GENERATORS) -> None:
        if "python" in generators:
            random.setstate(self._python)
        if "torch" in generators:
            torch.set_rng_state(self._torch)
        if self._numpy and "numpy" in generators:
            sys.modules["numpy.random"].set_state(self._numpy)
        if self._module and "accelerator" in generators:
            self._module.set_rng_state(self._accelerator, self._device)

    def plain(self) -> list[Any]:
        """In types that load with `weights_only`."""
        numpy = self._numpy and (self._numpy[0], self._numpy[1].tolist(), *self._numpy[2:])
        return [self._python, self._torch, numpy, self._accelerator]

    @classmethod
    def from_plain(cls, values: list[Any], device: torch.device) -> "RandomState":
        state = cls(device)
        state._python, state._torch, state._numpy, state._accelerator = values
        if state._numpy:
            importlib.import_module("numpy.random")
        return state
