"""The entry points that Lightning calls in every `Trainer()`, to get callbacks that the user has not passed.

Everyone who has keepstep installed runs this module, so it imports no guard, and only the distribution that
has called it. The package's metadata names `for_lightning` and `for_pytorch_lightning`, and pickles name
`_build`, so these must stay where they are.
"""

import functools
import importlib
import logging
from collections.abc import Sequence

from keepstep._config import Request, requests_from_environment
from keepstep_lightning._hooks import DiscoveredHooks


def for_lightning() -> list[DiscoveredHooks]:
    return _discover("lightning.pytorch")


def for_pytorch_lightning() -> list[DiscoveredHooks]:
    return _discover("pytorch_lightning")


def _discover(package: str) -> list[DiscoveredHooks]:
    try:
        requests = requests_from_environment()
        if not requests:
            return []
        return [_build(package, requests)]
    except Exception as error:
        # An error would break `Trainer()` for a user who has asked for nothing.
        logging.getLogger("keepstep").warning("keepstep: discovery is off: %s", error)
        return []


def _build(package: str, requests: Sequence[Request]) -> DiscoveredHooks:
    return _callback_class(package)(requests)


class _Picklable(DiscoveredHooks):
    """Pickle cannot import a class that is made at run time, so it is told to call `_build`."""

    _package: str

    def __reduce__(self) -> tuple[object, ...]:
        self._before_pickling()
        return _build, (self._package, self._requests)


@functools.cache
def _callback_class(package: str) -> type[_Picklable]:
    base = importlib.import_module(package).Callback
    return type("DiscoveredKeepStep", (_Picklable, base), {"_package": package})
