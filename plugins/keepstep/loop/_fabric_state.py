"""Keeps the loop's state in the checkpoints of `fabric.save`, under a key that `fabric.load` passes over.

That goes only for a state with an optimizer. Any other is a model that is published or fine-tuned, whose new
run has a place and random numbers of its own.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from keepstep._patching import wrapped
from keepstep._session import warn
from keepstep.loop._framework import is_named
from keepstep.loop._loads import Loads, when_imported
from keepstep.loop._state import LoopState, is_state

_loads: Loads[Mapping[str, object]] = Loads()


def watch_loads() -> None:
    for package in ("lightning.fabric", "lightning_fabric"):
        when_imported(f"{package}.fabric", _wrap_load)


def _wrap_load(module: ModuleType) -> None:
    original = module.Fabric.load

    @functools.wraps(original)
    def load(fabric: object, path: object, state: Any = None, *args: object, **kwargs: object) -> object:
        remainder = original(fabric, path, state, *args, **kwargs)
        if _is_for_resuming(state):
            # The rest of the remainder may be large, and is not ours to keep alive.
            ours = {key: value for key, value in remainder.items() if str(key).startswith("keepstep")}
            _loads.note(fabric, ours)
        return remainder

    module.Fabric.load = load


def _is_for_resuming(state: object) -> bool:
    """A script that has put a `Guarded` or its state in the checkpoint also loads that itself."""
    if not isinstance(state, Mapping) or "keepstep" in state:
        return False
    if any(is_named(each, "Guarded") for each in state.values()):
        return False
    return any(is_named(each, "Optimizer") or is_named(each, "_FabricOptimizer") for each in state.values())


class FabricEntries:
    def __init__(self, fabric: object, state: LoopState) -> None:
        self._fabric = fabric
        self._state = state
        self._key = _loads.name_for_next_block(fabric)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Takes up a checkpoint that is already loaded, too. Collective."""
        with _loads.block(self._fabric, self._load), wrapped(self._fabric, "save", self._save):
            yield

    def _save(
        self, save: Callable[..., None], path: object, state: Any, *args: object, **kwargs: object
    ) -> None:
        if _is_for_resuming(state):
            state = {**state, self._key: self._state.save()}
        save(path, state, *args, **kwargs)

    def _load(self, entries: Mapping[str, object]) -> None:
        is_resume = self._state.note_load()
        if not is_resume:
            return
        entry = entries.get(self._key)
        if is_state(entry):
            self._state.load(entry, is_asked_for=False)
            return
        if entry is not None:
            warn(f"The checkpoint's `{self._key}` entry is damaged. Resuming without it.")
        self._state.load_nothing()
