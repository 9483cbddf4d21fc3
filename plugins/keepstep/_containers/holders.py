"""Reads and writes what built-in containers and plain objects hold. None of an object's own code runs."""

import functools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

# A batch may refer to these, but they are no part of it.
_SHARED = (nn.Module, Optimizer, Dataset)
DICTS = (dict, OrderedDict, defaultdict)


@functools.lru_cache(maxsize=256)
def slots_of(kind: type) -> tuple[MemberDescriptorType, ...] | None:
    """None unless its slots and its dict are all there is to an instance."""
    if kind is SimpleNamespace:
        return ()
    if issubclass(kind, _SHARED) or hasattr(kind, "__del__"):
        return None
    try:
        # This refuses a class that has a base in C.
        object.__new__(kind)
    except Exception:
        return None
    members = (
        each for base in kind.__mro__ for each in vars(base).values() if type(each) is MemberDescriptorType
    )
    return tuple(each for each in members if each.__objclass__ in kind.__mro__)


def is_plain_object(value: object) -> bool:
    """Whether it is written in Python, and has a dict of attributes."""
    kind: type = type(value)
    return slots_of(kind) is not None and bool(kind.__dictoffset__)


def is_tuple(kind: type) -> bool:
    return kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def _dict_of(value: object) -> dict[Any, Any]:
    if type(value).__dictoffset__:
        return vars(value)
    return {}


def contents_of(value: Any, limit: int) -> dict[Any, Any] | None:
    """By key, index, name or slot. None for a container with more items, and for what cannot be read."""
    kind: type = type(value)
    if kind in DICTS:
        return dict(value) if len(value) <= limit else None
    if kind is list or is_tuple(kind):
        return dict(enumerate(value)) if len(value) <= limit else None
    slots = slots_of(kind)
    if slots is None:
        return None
    contents = dict(_dict_of(value))
    for slot in slots:
        with suppress(AttributeError):  # it has no value yet
            contents[slot] = slot.__get__(value)
    return contents


def is_unchanged(holder: object, contents: dict[Any, Any]) -> bool:
    now = contents_of(holder, len(contents))
    if now is None or now.keys() != contents.keys():
        return False
    return all(map(operator.is_, now.values(), contents.values()))


def fill(holder: Any, contents: dict[Any, Any]) -> None:
    kind: type = type(holder)
    if kind is list:
        holder[:] = contents.values()
        return
    contents = dict(contents)
    for slot in slots_of(kind) or ():
        if slot in contents:
            slot.__set__(holder, contents.pop(slot))
        else:
            with suppress(AttributeError):
                slot.__delete__(holder)
    items = holder if kind in DICTS else _dict_of(holder)
    items.clear()
    items.update(contents)


def maker_of(like: Any) -> Callable[[], Any]:
    """Makes an empty holder of the same kind."""
    kind: type = type(like)
    if kind is defaultdict:
        return functools.partial(defaultdict, like.default_factory)
    if kind in (*DICTS, list, SimpleNamespace):
        return functools.partial(kind)
    return functools.partial(object.__new__, kind)
