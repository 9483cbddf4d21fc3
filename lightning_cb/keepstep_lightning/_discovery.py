"""The entry points that Lightning calls in every `Trainer()`."""

import functools
import importlib
import logging
from collections.abc import Sequence
from typing import Any

from keepstep._config import Request, is_switched_off, requests_from_environment
from keepstep_lightning._hooks import Hooks


class Discovered(Hooks):
    _package: str

    def __reduce__(self) -> tuple[Any, ...]:
        self._before_pickling()
        return _build, (self._package, self._requests)


@functools.cache
def _callback_class(package: str) -> type[Discovered]:
    base = importlib.import_module(package).Callback
    return type("DiscoveredKeepStep", (Discovered, base), {"_package": package})


def _build(package: str, requests: Sequence[Request]) -> Discovered:
    callback = _callback_class(package)()
    callback._requests = requests
    return callback


def _discover(package: str) -> list[Discovered]:
    try:
        return [_build(package, requests)] if (requests := requests_from_environment()) else []
    except Exception as error:  # Lightning would fail in Trainer(), for a user who asked for nothing
        logging.getLogger("keepstep").warning("keepstep: discovery is off: %s", error)
        return []


for_lightning = functools.partial(_discover, "lightning.pytorch")
for_pytorch_lightning = functools.partial(_discover, "pytorch_lightning")


def drop_stale_discoveries(trainer: Any) -> None:
    """Lightning extends the user's list in place, so a reused list brings earlier discoveries along."""
    found = [callback for callback in trainer.callbacks if isinstance(callback, Discovered)]
    for callback in found:
        callback._requests = () if is_switched_off() else found[-1]._requests
    # Lightning may be calling `setup` on the first of them, so that one stays, with the newest requests.
    trainer.callbacks = [callback for callback in trainer.callbacks if callback not in found[1:]]
