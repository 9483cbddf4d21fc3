"""Each guard's options, declared once, and which request for a guard wins.

Discovery imports this module inside `Trainer()`, so it stays light.
"""

import enum
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from keepstep._errors import ConfigurationError
from keepstep._report import suggestion, warn

Weight = Literal["samples", "tokens", "sum"] | Callable[[Any], Any]
Option = bool | dict[str, Any]
_WHEN_INSTALLED = ("LossCycleGuard", "TrainMode")
_OFF, _ALL = {"off", "0", "false", "no"}, {"all", "keepstep", "on", "1", "true", "yes"}


class Origin(enum.IntEnum):
    """How a guard was asked for. The highest wins."""

    INSTALLED = enum.auto()  # discovery's default: must not change the numbers of a run that works
    ENVIRONMENT = enum.auto()
    BUNDLE = enum.auto()
    NAMED = enum.auto()


class Request(NamedTuple):
    name: str
    options: dict[str, Any] | None  # None turns the guard off
    origin: Origin


class Options:
    """Something in a trainer's callback list that asks for guards."""

    _requests: Sequence[Request] = ()


class GuardOptions(Options):
    """A subclass is named for its guard. Its `__init__` declares the options, each checked by its type."""

    def __init__(self) -> None:
        self._ask({})

    def _ask(self, given: Mapping[str, Any]) -> None:
        guard, kind = next((name, kind) for name, kind in _declared().items() if isinstance(self, kind))
        declared = inspect.signature(kind).parameters
        options = {name: _CHECKS[each.annotation](name, given[name]) for name, each in declared.items()}
        self._requests = [Request(guard, options, Origin.NAMED)]


def _declared() -> dict[str, type[GuardOptions]]:
    return {kind.__name__.removesuffix("Options"): kind for kind in GuardOptions.__subclasses__()}


class TrainModeOptions(GuardOptions):
    def __init__(self, *, keep_eval: str | Sequence[str] = ()) -> None:
        """`keep_eval`: names or shell-style patterns of modules to hold in eval mode, with their contents."""
        self._ask(locals())


class LossCycleGuardOptions(GuardOptions):
    """It has none."""


class SyncHooksOptions(GuardOptions):
    """It has none."""


class AutoMicrobatchOptions(GuardOptions):
    def __init__(
        self,
        *,
        split: Callable[[Any, int], Sequence[Any]] | None = None,
        weight: Weight | None = None,
        grow_after: int | None = None,
        vote_each_collective: bool = False,
        allow_inexact_split: bool = False,
    ) -> None:
        """`split`: `split(batch, size)` returns microbatches of at most `size` samples.
        `weight`: Declares that the batch may be split. The loss is a mean over its "samples", its "tokens" or
        what `weight(batch)` counts, or is a "sum", and no sample's loss depends on another sample.
        `grow_after`: Tries with less after this many batches with no failure. By default the wait adapts.
        `vote_each_collective`: Slower, but no rank ever computes on a failed peer's zeros.
        `allow_inexact_split`: If no exact remedy is enough, splits the batch although the result will differ.
        """
        self._ask(locals())


class LockstepOptions(GuardOptions):
    def __init__(self, *, skip_non_finite: bool = False) -> None:
        """`skip_non_finite` treats a NaN or infinite loss or gradient as no loss. Costs device syncs."""
        self._ask(locals())


class ParameterGuardOptions(GuardOptions):
    def __init__(self, *, keep_unsharded: str | Sequence[str] = ()) -> None:
        """`keep_unsharded`: names or patterns of parameters or modules that stay whole under ZeRO-3."""
        self._ask(locals())


class ElasticResumeOptions(GuardOptions):
    def __init__(
        self, *, convert_dir: str | Path | None = None, max_concurrent_loads: int | None = None
    ) -> None:
        """`convert_dir`: Has no effect: checkpoints are read where they lie.
        `max_concurrent_loads`: How many ranks of a node read a single-file checkpoint at once.
        """
        self._ask(locals())


class HangReportOptions(GuardOptions):
    def __init__(
        self,
        *,
        report_dir: str | Path | None = None,
        slow_after: float | None = 120,
        check_drift_every: int | None = 500,
    ) -> None:
        """`report_dir`: Where the report's file goes. By default, the trainer's own directory.
        `slow_after`: After so many seconds of waiting for a rank, logs where it is. It is never stopped.
        `check_drift_every`: The most batches between two comparisons of the replicated parameters.
        """
        self._ask(locals())


class ExactResumeOptions(GuardOptions):
    def __init__(self, *, same_data: bool = False) -> None:
        """`same_data`: Declares that a resumed loader gives the whole saved epoch from its first sample on.
        Its batches are then skipped by their count. Lightning and a plain loop need that for a stream, for a
        sampler of your own, and for random transforms that cannot be repeated.
        """
        self._ask(locals())


class HealthCheckOptions(GuardOptions):
    def __init__(
        self,
        *,
        non_finite: bool = True,
        shared_samples: bool = True,
        optimizer_settings: bool = True,
        clipping: bool = True,
        empty_weights: bool = True,
    ) -> None:
        """`non_finite`: Keeps a NaN or infinite gradient out of the weights, and stops with its source.
        `shared_samples`: Warns of ranks that train on the same samples.
        `optimizer_settings`: Stops ranks whose learning rates or other settings differ.
        `clipping`: Makes `clip_grad_norm_` use the whole gradient's norm, or stops if it cannot.
        `empty_weights`: Stops a save of the empty tensors that stand for ZeRO-3's weights.
        """
        self._ask(locals())


class KeepStepOptions(Options):
    def __init__(
        self,
        *,
        train_mode: Option = True,
        loss_cycle_guard: Option = True,
        auto_microbatch: Option = True,
        lockstep: Option = True,
        parameter_guard: Option = True,
        elastic_resume: Option = True,
        hang_report: Option = True,
        health_check: Option = True,
        exact_resume: Option = True,
    ) -> None:
        """Each option is True, False, or a dict of that guard's arguments."""
        self._requests = bundle(locals())


def bundle(given: Mapping[str, object]) -> list[Request]:
    """Takes the `locals()` of an `__init__` with an option for each guard, such as `train_mode`."""
    requests = []
    for option, value in ((option, value) for option, value in given.items() if option != "self"):
        kind = _declared()[name := option.title().replace("_", "")]
        if not isinstance(value, bool | Mapping):
            wanted = f"True, False or a dict of {name}'s arguments"
            raise ConfigurationError(f"{option}= takes {wanted}, not {value!r}.")
        arguments = dict(value) if isinstance(value, Mapping) else {}
        known = inspect.signature(kind).parameters
        for key in (key for key in arguments if key not in known):
            hint = suggestion(str(key), known) if known else "It takes none."
            raise ConfigurationError(f"{name} has no argument {key!r}. {hint}")
        checked = kind(**arguments)._requests[0].options
        requests.append(Request(name, None if value is False else checked, Origin.BUNDLE))
    return requests


def requests_from_environment() -> list[Request]:
    """What the KEEPSTEP variable asks of a trainer that has discovered keepstep."""
    if is_switched_off():
        return []
    known, chosen = {request.name.lower(): request for request in KeepStepOptions()._requests}, set[str]()
    for word in _words():
        if (name := word.lower().replace("_", "")) in _ALL or name in known:
            chosen.update(known if name in _ALL else [name])
        else:
            valid = f"all, off, or a comma list of {', '.join(request.name for request in known.values())}"
            warn(f"Ignoring {word!r} in KEEPSTEP. Valid under Lightning: {valid}.")
    origin = Origin.ENVIRONMENT if chosen else Origin.INSTALLED
    return [known[name.lower()]._replace(origin=origin) for name in sorted(chosen) or _WHEN_INSTALLED]


def is_switched_off() -> bool:
    return not _OFF.isdisjoint(map(str.lower, _words()))


def _words() -> list[str]:
    return [word.strip() for word in os.environ.get("KEEPSTEP", "").split(",") if word.strip()]


def _with_defaults(request: Request) -> Request:
    """A callback that an earlier release has pickled lacks the options that have been added since."""
    if request.options is None:
        return request
    return request._replace(options=_declared()[request.name](**request.options)._requests[0].options)


def winning_requests(callbacks: Iterable[object]) -> dict[str, Request]:
    """One request for each guard that is on."""
    requests = [request for c in callbacks if isinstance(c, Options) for request in c._requests]
    winners: dict[str, Request] = {}
    for request in sorted(map(_with_defaults, requests), key=lambda request: -request.origin):
        winner = winners.setdefault(request.name, request)
        if winner.origin is request.origin and winner.options != request.options:
            both = f"with {winner.options} and with {request.options}"
            raise ConfigurationError(f"{request.name} is set up twice, {both}. Keep one of the callbacks.")
    return {name: request for name, request in winners.items() if request.options is not None}


def _patterns(argument: str, value: object) -> tuple[str, ...]:
    patterns = (value,) if isinstance(value, str) else value
    if isinstance(patterns, Sequence | set | frozenset) and all(p and isinstance(p, str) for p in patterns):
        # The order of a set differs between processes, and the ranks compare their settings.
        return tuple(patterns if isinstance(patterns, Sequence) else sorted(patterns))
    wanted = "names or patterns, such as ['teacher', 'encoder.layers.*.norm']"
    raise ConfigurationError(f"{argument}= takes {wanted}, not a {type(value).__name__}: {value!r:.80}")


def _check(wanted: str, fits: Callable[[Any], object]) -> Callable[[str, Any], object]:
    def checked(argument: str, value: object) -> object:
        if not fits(value):
            raise ConfigurationError(f"{argument}= takes {wanted}, not {value!r:.80}.")
        return str(value) if isinstance(value, Path) else value

    return checked


def _is_positive(value: Any, *kinds: type) -> bool:
    return value is None or (type(value) in kinds and value > 0)


def _is_function(value: object) -> bool:
    return value is None or (callable(value) and not isinstance(value, type))


def _is_weight(value: object) -> bool:
    return value in ("samples", "tokens", "sum") if isinstance(value, str) else _is_function(value)


_CHECKS: dict[object, Callable[[str, Any], object]] = {
    bool: _check("True or False", lambda v: isinstance(v, bool)),
    int | None: _check("a positive int or None", lambda v: _is_positive(v, int)),
    float | None: _check("a positive float or None", lambda v: _is_positive(v, int, float)),
    str | Path | None: _check("a directory's path", lambda v: isinstance(v, str | Path | None) and v != ""),
    str | Sequence[str]: _patterns,
    Weight | None: _check('"samples", "tokens", "sum" or a function', _is_weight),
    Callable[[Any, int], Sequence[Any]] | None: _check("a function or a callable instance", _is_function),
}
