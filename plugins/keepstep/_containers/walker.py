"""The traversals of nested values. Code that walks chooses which containers to open, and nothing else."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar, cast

from keepstep._containers.kinds import PLAIN_OBJECT, Children, Kind, kind_of, raw_kind_of

T = TypeVar("T")


class Walker:
    """Walks through some kinds of container, and takes every other value for a leaf."""

    # Unlike `isinstance`, `type` runs none of a value's own code.
    _class_of: Callable[[object], type] = type

    def __init__(self, classify: Callable[[type], Kind | None]) -> None:
        """`classify` gives the kind of each class that is to be opened. Its answers are cached."""
        self._classify = functools.lru_cache(maxsize=1024)(classify)

    @classmethod
    def of(cls, *opened: type, with_subclasses: bool = True) -> "Walker":
        """Returns a walker that opens containers of these classes."""

        def classify(candidate: type) -> Kind | None:
            if candidate in opened or (with_subclasses and issubclass(candidate, opened)):
                return kind_of(candidate)
            return None

        return cls(classify)

    def kind_of(self, value: object) -> Kind | None:
        """Returns None for a leaf."""
        return self._classify(self._class_of(value))

    def kind_of_container(self, container: object) -> Kind:
        kind = self.kind_of(container)
        assert kind is not None
        return kind

    def children(self, value: object, limit: int | None = None) -> Children | None:
        """Returns None for a leaf, and for a collection with more items than the limit."""
        kind = self.kind_of(value)
        if kind is None:
            return None
        if limit is not None and kind is not PLAIN_OBJECT and len(cast(Sized, value)) > limit:
            return None
        return kind.children(value)

    def values(self, container: object) -> list[object]:
        """Returns a container's children without their keys."""
        return self.kind_of_container(container).values(container)

    def has_children(self, container: object, children: Children) -> bool:
        """Returns whether the container still holds these very objects."""
        now = self.children(container, limit=len(children))
        if now is None or now.keys() != children.keys():
            return False
        return all(map(operator.is_, now.values(), children.values()))

    def refill(self, container: object, children: Children) -> None:
        self.kind_of_container(container).refill(container, children)

    def leaves(self, value: object) -> Iterator[object]:
        """Yields the leaves in the order in which they are written."""
        children = self.children(value)
        if children is None:
            yield value
            return
        for child in children.values():
            yield from self.leaves(child)

    def find(self, value: object, wanted: type[T], path: str) -> Iterator[tuple[str, T]]:
        """Yields the leaves of one class, each with an expression for it that starts with `path`."""
        kind = self.kind_of(value)
        if kind is None:
            if isinstance(value, wanted):
                yield path, value
            return
        for key, child in kind.children(value).items():
            # A batch may hold long lists of these, and making their paths would be slow.
            if not isinstance(child, (str, int, float)):
                yield from self.find(child, wanted, kind.path_to(path, value, key))

    def with_leaves(self, value: object, change: Callable[[Any], object]) -> Any:
        """Returns new containers around `change(leaf)` for each leaf. The value is left as it is."""
        kind = self._classify(self._class_of(value))
        if kind is None:
            return change(value)
        return self._with_children(value, kind, change)

    def _with_children(self, container: object, kind: Kind, change: Callable[[object], object]) -> object:
        children = {key: self.with_leaves(child, change) for key, child in kind.children(container).items()}
        return self._rebuilt(container, kind, children)

    def _rebuilt(self, like: object, kind: Kind, children: Children) -> object:
        return kind.rebuilt(like, children)


# This opens only the three classes themselves, as they appear in the arguments of a call.
BUILT_INS = Walker.of(dict, list, tuple, with_subclasses=False)
# This opens what a program keeps its own records in.
COLLECTIONS = Walker.of(dict, list, tuple, deque, set)
# This opens plain objects too, and runs none of their code. Objects may refer to each other in a circle.
OBJECTS = Walker(raw_kind_of)


def breadth_first(roots: Iterable[T], visit: Callable[[T], Iterable[T]]) -> None:
    """Visits the roots, then all that those visits have returned, and so on.

    This is for values that may refer to each other in a circle, so `visit` must return nothing for one that
    it has seen. Each value is first met on the shortest way to it, which gives it the plainest name.
    """
    pending = deque(roots)
    while pending:
        pending.extend(visit(pending.popleft()))
