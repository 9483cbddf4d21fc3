"""The entry points that Lightning calls in every `Trainer()`, and the KEEPSTEP variable."""

import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

from keepstep._report import logger, warn
from keepstep._settings import KeepStepSettings, Origin, Request
from keepstep_lightning._hooks import Hooks

_WHEN_INSTALLED = ("LossCycleGuard", "TrainMode")
_OFF, _ALL = {"off", "0", "false", "no"}, {"all", "keepstep", "on", "1", "true", "yes"}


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


def _words() -> list[str]:
    return [word.strip() for word in os.environ.get("KEEPSTEP", "").split(",") if word.strip()]


def _is_off() -> bool:
    return not _OFF.isdisjoint(map(str.lower, _words()))


def _requests_from_environment() -> list[Request]:
    if _is_off():
        return []
    known = {request.name.lower(): request for request in KeepStepSettings()._requests}
    chosen: set[str] = set()
    for word in _words():
        name = word.lower().replace("_", "")
        if name in _ALL:
            chosen.update(known)
        elif name in known:
            chosen.add(name)
        else:
            valid = ", ".join(request.name for request in known.values())
            warn(
                f"Ignoring {word!r} in KEEPSTEP. Valid under Lightning: all, off, or a comma list of {valid}."
            )
    if chosen:
        return [known[name]._replace(origin=Origin.ENVIRONMENT) for name in sorted(chosen)]
    return [known[name.lower()]._replace(origin=Origin.INSTALLED) for name in _WHEN_INSTALLED]


def _discover(package: str) -> list[Discovered]:
    try:
        requests = _requests_from_environment()
        return [_build(package, requests)] if requests else []
    except Exception as error:  # Lightning would fail in Trainer(), for a user who asked for nothing
        logger.warning("keepstep: discovery is off: %s", error)
        return []


def for_lightning() -> list[Discovered]:
    return _discover("lightning.pytorch")


def for_pytorch_lightning() -> list[Discovered]:
    return _discover("pytorch_lightning")


def without_stale_discoveries(trainer: Any) -> list[Any]:
    """Lightning extends the user's list in place, so a reused list brings earlier discoveries along."""
    found = [callback for callback in trainer.callbacks if isinstance(callback, Discovered)]
    for callback in found:
        callback._requests = () if _is_off() else found[-1]._requests
    # The first stays, because it may be the callback that is being set up right now.
    trainer.callbacks = [callback for callback in trainer.callbacks if callback not in found[1:]]
    return list(trainer.callbacks)
