"""The one definition of what a container is, what its children are, and how it is rebuilt or refilled."""

import copy
import dataclasses
import functools
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

# A container's children, by their keys, indices, names or slots.
Children = dict[Any, Any]

DICTS = (dict, OrderedDict, defaultdict)
# A batch may refer to these, but they are no part of it.
_SHARED = (nn.Module, Optimizer, Dataset)


class Kind:
    """A family of containers that are read and written in the same way."""

    def children(self, container: Any) -> Children:
        """Returns a new dict, which the caller may keep or change."""
        raise NotImplementedError

    def values(self, container: Any) -> list[object]:
        """Returns the children without their keys, which is quicker for a collection."""
        return list(self.children(container).values())

    def rebuilt(self, like: Any, children: Children) -> object:
        """Returns a container of the same class as `like`, which is left unchanged."""
        raise NotImplementedError

    def refill(self, container: Any, children: Children) -> None:
        """Replaces the children in place, so that all who hold the container see them."""
        raise NotImplementedError

    def path_to(self, path: str, container: object, key: Any) -> str:
        """Returns the expression for a child, given the one for its container."""
        if hasattr(container, "_fields"):
            return f"{path}.{container._fields[key]}"
        return f"{path}[{key!r}]"


class _Mapping(Kind):
    def children(self, container: Mapping[object, object]) -> Children:
        return dict(container)

    def values(self, container: Mapping[object, object]) -> list[object]:
        # This does not call a dict's `__getitem__`, in which ZeRO-3 gathers a parameter.
        return list(container.values())

    def rebuilt(self, like: Mapping[object, object], children: Children) -> object:
        cls: Any = type(like)
        if cls is dict:
            return children
        if isinstance(like, UserDict):
            # This keeps the other attributes, such as the encodings of a BatchEncoding.
            twin = cls.__new__(cls)
            vars(twin).update(vars(like), data=children)
            return twin
        if isinstance(like, dict):
            twin = copy.copy(like)
            for key, child in children.items():
                twin[key] = child
            return twin
        twin = cls(children)
        if hasattr(cls, "auto_batch_size_"):
            # A TensorDict has a shape of its own, which must follow that of its new tensors.
            twin.auto_batch_size_(getattr(like, "batch_dims", None))
        return twin

    def refill(self, container: MutableMapping[object, object], children: Children) -> None:
        container.clear()
        # A Counter's `update` would add.
        for key, child in children.items():
            container[key] = child


class _Sequence(Kind):
    def children(self, container: Iterable[object]) -> Children:
        return dict(enumerate(container))

    def values(self, container: Iterable[object]) -> list[object]:
        return list(container)

    def rebuilt(self, like: Any, children: Children) -> object:
        if hasattr(like, "_make"):
            return like._make(children.values())
        return type(like)(children.values())

    def refill(self, container: list[object] | deque[object], children: Children) -> None:
        container.clear()
        container.extend(children.values())


class _Deque(_Sequence):
    def rebuilt(self, like: deque[object], children: Children) -> object:
        return type(like)(children.values(), like.maxlen)


class _Set(_Sequence):
    def refill(self, container: Any, children: Children) -> None:
        container.clear()
        container.update(children.values())


class _Dataclass(Kind):
    def children(self, container: Any) -> Children:
        return {field.name: getattr(container, field.name, None) for field in dataclasses.fields(container)}

    def rebuilt(self, like: object, children: Children) -> object:
        twin = copy.copy(like)
        self.refill(twin, children)
        return twin

    def refill(self, container: object, children: Children) -> None:
        # A frozen dataclass refuses `setattr`.
        for name, child in children.items():
            object.__setattr__(container, name, child)

    def path_to(self, path: str, container: object, key: object) -> str:
        return f"{path}.{key}"


class _PlainObject(Kind):
    """An object that is written in Python. None of its own code runs when it is read or written."""

    def children(self, container: object) -> Children:
        cls: type = type(container)
        children: Children = dict(_attributes_of(container))
        for slot in slots_of(cls) or ():
            # A slot may have no value yet.
            with suppress(AttributeError):
                children[slot] = slot.__get__(container)
        return children

    def rebuilt(self, like: object, children: Children) -> object:
        twin = maker_of(like)()
        self.refill(twin, children)
        return twin

    def refill(self, container: object, children: Children) -> None:
        cls: type = type(container)
        children = dict(children)
        for slot in slots_of(cls) or ():
            if slot in children:
                slot.__set__(container, children.pop(slot))
            else:
                with suppress(AttributeError):
                    slot.__delete__(container)
        attributes = _attributes_of(container)
        attributes.clear()
        attributes.update(children)

    def path_to(self, path: str, container: object, key: object) -> str:
        return f"{path}.{getattr(key, '__name__', key)}"


MAPPING = _Mapping()
SEQUENCE = _Sequence()
DEQUE = _Deque()
SET = _Set()
DATACLASS = _Dataclass()
PLAIN_OBJECT = _PlainObject()


def kind_of(cls: type) -> Kind | None:
    """Returns the kind by which a class presents its contents, or None if it is no container."""
    if issubclass(cls, Mapping):
        return MAPPING
    if issubclass(cls, list | tuple):
        return SEQUENCE
    if dataclasses.is_dataclass(cls):
        return DATACLASS
    if issubclass(cls, deque):
        return DEQUE
    if issubclass(cls, set):
        return SET
    return None


def raw_kind_of(cls: type) -> Kind | None:
    """Returns the kind by which all of an instance is read without running its own code, if there is one."""
    if cls in DICTS:
        return MAPPING
    if cls is list or is_tuple(cls):
        return SEQUENCE
    if slots_of(cls) is not None:
        return PLAIN_OBJECT
    return None


def is_tuple(cls: type) -> bool:
    """Returns whether the class is `tuple` or a named tuple. Other subclasses may hold more than items."""
    return cls is tuple or (issubclass(cls, tuple) and hasattr(cls, "_make"))


def is_plain_object(value: object) -> bool:
    """Returns whether the value's class is written in Python, and gives it a dict of attributes."""
    cls: type = type(value)
    return slots_of(cls) is not None and bool(cls.__dictoffset__)


@functools.lru_cache(maxsize=256)
def slots_of(cls: type) -> tuple[MemberDescriptorType, ...] | None:
    """Returns the slots of a class, or None if there is more to an instance than its slots and its dict."""
    if cls is SimpleNamespace:
        return ()
    if issubclass(cls, _SHARED) or hasattr(cls, "__del__"):
        return None
    try:
        # This refuses a class that has a base in C.
        object.__new__(cls)
    except Exception:
        return None
    slots = []
    for base in cls.__mro__:
        for member in vars(base).values():
            if type(member) is MemberDescriptorType and member.__objclass__ in cls.__mro__:
                slots.append(member)
    return tuple(slots)


def maker_of(like: object) -> Callable[[], object]:
    """Returns a maker of empty dicts, lists or plain objects like this one, which does not hold it."""
    cls: type = type(like)
    if type(like) is defaultdict:
        return functools.partial(defaultdict, like.default_factory)
    if cls in (*DICTS, list, SimpleNamespace):
        return functools.partial(cls)
    return functools.partial(object.__new__, cls)


def _attributes_of(value: object) -> dict[str, object]:
    if type(value).__dictoffset__:
        return vars(value)
    return {}
