"""Takes apart and rebuilds batches and outputs: nests of mappings, lists, tuples and dataclasses."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeGuard

from torch import Tensor

from keepstep._containers.arrays import is_numpy
from keepstep._containers.kinds import DATACLASS, MAPPING, SEQUENCE, Children, Kind, kind_of
from keepstep._containers.walker import Walker
from keepstep._errors import BatchError
from keepstep._report import with_argument

OWN_SPLIT = f"For your own split(batch, size), use {with_argument('auto_microbatch', 'split', 'split')}."

# A class raises one of these if it cannot be made from its children alone.
_REBUILD_ERRORS = (AttributeError, KeyError, TypeError, ValueError)


def _kind_in_a_batch(cls: type) -> Kind | None:
    kind = kind_of(cls)
    if kind in (MAPPING, SEQUENCE, DATACLASS) and not issubclass(cls, Tensor):
        return kind
    return None


def _is_list_of_texts(value: object) -> TypeGuard[Sequence[str]]:
    """Such a list may be long, so only its ends are looked at."""
    if type(value) is not list and type(value) is not tuple:
        return False
    return bool(value) and isinstance(value[0], str) and isinstance(value[-1], str)


class _BatchWalker(Walker):
    # A proxy for a container counts as that container.
    _class_of = attrgetter("__class__")

    def _with_children(self, container: object, kind: Kind, change: Callable[[object], object]) -> object:
        if _is_list_of_texts(container):
            return container[:]
        return super()._with_children(container, kind, change)

    def _rebuilt(self, like: object, kind: Kind, children: Children) -> object:
        try:
            return kind.rebuilt(like, children)
        except _REBUILD_ERRORS:
            # A healthy run must not fail for this. It matters only if the batch has to be split.
            return like


BATCHES = _BatchWalker(_kind_in_a_batch)


def fields(value: object) -> Children | None:
    """Returns the children of a container, and None for anything else."""
    return BATCHES.children(value)


def rebuilt(like: object, children: Children) -> Any:
    """Returns a container of the same class as `like`, which is left unchanged."""
    try:
        return BATCHES.kind_of_container(like).rebuilt(like, children)
    except _REBUILD_ERRORS as error:
        raise BatchError(f"Cannot build a {type(like).__name__} from its fields. {OWN_SPLIT}") from error


def path_to(path: str, container: object, key: object) -> str:
    """Returns the expression for a child, such as `batch['labels']`, given the one for its container."""
    return BATCHES.kind_of_container(container).path_to(path, container, key)


def tensors(value: object, path: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor with an expression for it."""
    return BATCHES.find(value, Tensor, path)


def with_leaves(value: object, change: Callable[[Any], object]) -> Any:
    """Returns new containers around `change(leaf)` for all that is no container."""
    return BATCHES.with_leaves(value, change)


def mapped(
    value: object, change: Callable[[Tensor], object], change_array: Callable[[Any], object] | None = None
) -> Any:
    """Returns new containers around `change` of each tensor, and `change_array` of each NumPy value."""

    def change_leaf(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if change_array and is_numpy(leaf):
            return change_array(leaf)
        return leaf

    return BATCHES.with_leaves(value, change_leaf)
