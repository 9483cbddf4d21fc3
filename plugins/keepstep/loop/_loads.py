"""Notes the checkpoints that a script loads through accelerate or Fabric.

It does so before its `with Guarded` block as a rule, and neither framework remembers that. So their method
for loading is wrapped for the life of the process. The wrapper only takes a note, and changes nothing.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")


@dataclass
class _Load(Generic[T]):
    found: T
    # The depths of the blocks that have taken it. A block that is entered again must not go back to it.
    taken: set[int] = field(default_factory=set)


class Loads(Generic[T]):
    """The latest load of each Accelerator or Fabric, and the blocks that are open with it."""

    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[object, _Load[T]] = WeakKeyDictionary()
        self._blocks: WeakKeyDictionary[object, list[Callable[[T], None]]] = WeakKeyDictionary()

    def note(self, owner: object, found: T) -> None:
        """The open blocks get it at once, and any other when it opens."""
        blocks = self._blocks.get(owner, [])
        self._latest[owner] = _Load(found, set(range(len(blocks))))
        for load in blocks:
            load(found)

    def name_for_next_block(self, owner: object) -> str:
        """Nested blocks, as for two models, each have a state of their own in one checkpoint."""
        depth = len(self._blocks.get(owner, []))
        if depth == 0:
            return "keepstep"
        return f"keepstep_{depth}"

    @contextmanager
    def block(self, owner: object, load: Callable[[T], None]) -> Iterator[None]:
        blocks = self._blocks.setdefault(owner, [])
        latest = self._latest.get(owner)
        if latest is not None and len(blocks) not in latest.taken:
            latest.taken.add(len(blocks))
            load(latest.found)
        blocks.append(load)
        try:
            yield
        finally:
            blocks.remove(load)


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Runs `action` on a module now, or once the script imports it. It imports nothing itself."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))


class _Finder:
    """Leaves the search to the other finders, and adds the action to the module's loader.

    The `sitecustomize` of `keepstep run` has one of its own, since that may import nothing of keepstep's.
    """

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action
        self._is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            loader.exec_module = partial(self._execute, loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        # An archive has one loader for all of its modules.
        if module.__name__ == self._name:
            self._action(module)
