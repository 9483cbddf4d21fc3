"""Declares each guard's options once, checks them, and decides which request for a guard wins.

An adapter's callback inherits from one of the `...Options` classes, and so has the same arguments under every
trainer. Their `__init__`s name each argument with its type, because LightningCLI reads their signatures.

Lightning's discovery imports this module inside every `Trainer()`, so it must import no guard or engine.
"""

import enum
import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from keepstep._base_errors import ConfigurationError
from keepstep._report import suggestion, warn
from keepstep._under_run import is_under_run, options_of_run

# The batch that these functions are given is the user's own, and may be of any type.
Weight = Literal["samples", "tokens", "sum"] | Callable[[Any], Any]
Split = Callable[[Any, int], Sequence[Any]]
Option = bool | dict[str, Any]

# Discovery turns these guards on unasked. They must not change the numbers of a run that works.
_ON_WHEN_INSTALLED = ("LossCycleGuard", "TrainMode")
# The KEEPSTEP variable takes these words, besides the names of guards.
_WORDS_FOR_OFF = {"off", "0", "false", "no"}
_WORDS_FOR_ALL = {"all", "keepstep", "on", "1", "true", "yes"}
# Passing one of these is an error, but a callback that an earlier release has pickled still holds them.
_REMOVED_ARGUMENTS = {("ElasticResume", "convert_dir")}


class Origin(enum.IntEnum):
    """How a guard was asked for. The highest wins. Pickled callbacks hold these values."""

    INSTALLED = 1  # Lightning has discovered keepstep, and the user has said nothing.
    ENVIRONMENT = 2  # The KEEPSTEP variable names the guard, or `keepstep run` has turned it on.
    BUNDLE = 3  # The user has passed `KeepStep()`.
    NAMED = 4  # The user has passed the guard's own callback.
    FILE = 5  # The file of `keepstep run --config` gives the guard's options.


class Request(NamedTuple):
    """Asks for a guard, or turns it off if `options` is None. Pickled callbacks hold these fields."""

    name: str
    options: dict[str, Any] | None
    origin: Origin


class Options:
    """Something in a trainer's callback list that asks for guards."""

    _requests: Sequence[Request] = ()


class GuardOptions(Options):
    """Asks for one guard. A direct subclass is named for it, and declares its options in `__init__`."""

    def __init__(self) -> None:
        self._ask({})

    def _ask(self, given: Mapping[str, object]) -> None:
        """Takes the `locals()` of `__init__`, and checks each argument by its declared type."""
        guard, declaring = next(
            (name, cls) for name, cls in declared_guards().items() if isinstance(self, cls)
        )
        options = {}
        for argument, parameter in inspect.signature(declaring).parameters.items():
            check = _CHECKS[parameter.annotation]
            options[argument] = check(argument, given[argument])
        self._requests = [Request(guard, options, Origin.NAMED)]


def declared_guards() -> dict[str, type[GuardOptions]]:
    """Returns the class that declares each guard's options, by the guard's name."""
    return {cls.__name__.removesuffix("Options"): cls for cls in GuardOptions.__subclasses__()}


def option_of(guard: str) -> str:
    """Returns the option of `KeepStep` for a guard, such as "train_mode" for "TrainMode"."""
    return re.sub(r"(?<=.)([A-Z])", r"_\1", guard).lower()


class TrainModeOptions(GuardOptions):
    def __init__(self, *, keep_eval: str | Sequence[str] = ()) -> None:
        """`keep_eval`: names or shell-style patterns of modules to hold in eval mode, with their contents."""
        self._ask(locals())


class LossCycleGuardOptions(GuardOptions):
    """LossCycleGuard takes no arguments."""


class SyncHooksOptions(GuardOptions):
    """SyncHooks takes no arguments."""


class AutoMicrobatchOptions(GuardOptions):
    def __init__(
        self,
        *,
        split: Split | None = None,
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
    def __init__(self, *, max_concurrent_loads: int | None = None) -> None:
        """`max_concurrent_loads`: How many ranks of a node read a single-file checkpoint at once."""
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
    """Asks for all guards at once."""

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


def check_option_names(options: Iterable[str]) -> None:
    """Refuses a key that is no option of `KeepStep`, where the options come from a file and not a call."""
    known = inspect.signature(KeepStepOptions).parameters
    for option in options:
        if option not in known:
            raise ConfigurationError(f"KeepStep has no option {option!r}. {suggestion(option, known)}")


def bundle(given: Mapping[str, object]) -> list[Request]:
    """Takes the `locals()` of an `__init__` that has an option for each guard, such as `train_mode`."""
    return [_bundled_request(option, value) for option, value in given.items() if option != "self"]


def _bundled_request(option: str, value: object) -> Request:
    guard = option.title().replace("_", "")
    if value is False:
        return Request(guard, None, Origin.BUNDLE)
    if value is True:
        return Request(guard, _checked(guard, {}), Origin.BUNDLE)
    if not isinstance(value, Mapping):
        raise ConfigurationError(
            f"{option}= takes True, False or a dict of {guard}'s arguments, not {value!r}."
        )
    known = inspect.signature(declared_guards()[guard]).parameters
    for argument in value:
        if argument not in known:
            hint = _hint(guard, str(argument), list(known))
            raise ConfigurationError(f"{guard} has no argument {argument!r}. {hint}")
    return Request(guard, _checked(guard, value), Origin.BUNDLE)


def _hint(guard: str, wrong: str, known: Sequence[str]) -> str:
    if (guard, wrong) in _REMOVED_ARGUMENTS:
        return "It has been removed, and had no effect. Leave it out."
    if not known:
        return "It takes none."
    return suggestion(wrong, known)


def _checked(guard: str, arguments: Mapping[str, object]) -> dict[str, object] | None:
    """Returns all of a guard's options: the arguments after their checks, and the defaults of the others."""
    (request,) = declared_guards()[guard](**arguments)._requests
    return request.options


def requests_from_environment(guards: Iterable[str] | None = None) -> list[Request]:
    """Returns what KEEPSTEP and `keepstep run` ask of a trainer's `guards`, by default of `KeepStep`'s."""
    if is_switched_off():
        return []
    if guards is None:
        guards = [request.name for request in KeepStepOptions()._requests]
    offered = list(guards)
    chosen = _chosen_among(offered)
    if not chosen and not is_under_run():
        return [Request(guard, _checked(guard, {}), Origin.INSTALLED) for guard in _ON_WHEN_INSTALLED]

    in_file = options_of_run()
    requests = []
    for guard in sorted(chosen or offered):
        value = in_file.get(option_of(guard), True)
        origin = Origin.FILE
        if value is True:
            origin = Origin.ENVIRONMENT
        requests.append(_bundled_request(option_of(guard), value)._replace(origin=origin))
    return requests


def _chosen_among(guards: Sequence[str]) -> set[str]:
    """Returns the guards that the KEEPSTEP variable names."""
    known = {guard.lower(): guard for guard in guards}
    chosen: set[str] = set()
    for word in _words():
        name = word.lower().replace("_", "")
        if name in _WORDS_FOR_ALL:
            chosen.update(guards)
        elif name in known:
            chosen.add(known[name])
        else:
            warn(f"Ignoring {word!r} in KEEPSTEP. It takes all, off, or a comma list of {', '.join(guards)}.")
    return chosen


def is_switched_off() -> bool:
    """Tells whether the KEEPSTEP variable turns discovery off."""
    return any(word.lower() in _WORDS_FOR_OFF for word in _words())


def _words() -> list[str]:
    return [word.strip() for word in os.environ.get("KEEPSTEP", "").split(",") if word.strip()]


def winning_requests(callbacks: Iterable[object]) -> dict[str, Request]:
    """Returns one request for each guard that is on, by the guard's name."""
    return winning(_requests_of(callbacks))


def adds_to(callbacks: Iterable[object], requests: Sequence[Request]) -> bool:
    """Tells whether a callback with these requests would change anything beside the given callbacks."""
    given = _requests_of(callbacks)
    return winning([*given, *requests]) != winning(given)


def _requests_of(callbacks: Iterable[object]) -> list[Request]:
    requests = []
    for callback in callbacks:
        if isinstance(callback, Options):
            requests += [_up_to_date(request) for request in callback._requests]
    return requests


def winning(requests: Iterable[Request]) -> dict[str, Request]:
    winners: dict[str, Request] = {}
    for request in sorted(requests, key=lambda request: request.origin, reverse=True):
        winner = winners.setdefault(request.name, request)
        if winner.options == request.options:
            continue
        if winner.origin is request.origin:
            raise ConfigurationError(
                f"{request.name} is set up twice, with {winner.options} and with {request.options}. "
                "Keep one of the callbacks."
            )
        # The file fills in for a callback that has no options of its own. It overrules none that has.
        if winner.origin is Origin.FILE and request.options != _checked(request.name, {}):
            raise ConfigurationError(
                f"{request.name} is set up twice: with {winner.options or 'false'} in the file of "
                f"`keepstep run --config`, and with {request.options or False} in a callback. Keep one."
            )
    return {name: request for name, request in winners.items() if request.options is not None}


def _up_to_date(request: Request) -> Request:
    """Gives the request of a callback that an earlier release has pickled exactly this release's options."""
    if request.options is None:
        return request
    arguments = {
        argument: value
        for argument, value in request.options.items()
        if (request.name, argument) not in _REMOVED_ARGUMENTS
    }
    return request._replace(options=_checked(request.name, arguments))


def _check_patterns(argument: str, value: object) -> tuple[str, ...]:
    patterns = value
    if isinstance(value, str):
        patterns = (value,)
    if not isinstance(patterns, Sequence | set | frozenset) or not all(map(_is_pattern, patterns)):
        raise ConfigurationError(
            f"{argument}= takes names or patterns, such as ['teacher', 'encoder.layers.*.norm'], "
            f"not a {type(value).__name__}: {value!r:.80}"
        )
    if isinstance(patterns, Sequence):
        return tuple(patterns)
    # The order of a set differs between processes, and the ranks compare their settings.
    return tuple(sorted(patterns))


def _check(wanted: str, fits: Callable[[object], bool], argument: str, value: object) -> object:
    if not fits(value):
        raise ConfigurationError(f"{argument}= takes {wanted}, not {value!r:.80}.")
    # A path becomes text, so that one directory is one setting however it was given.
    if isinstance(value, Path):
        return str(value)
    return value


def _is_pattern(value: object) -> bool:
    return isinstance(value, str) and value != ""


def _is_bool(value: object) -> bool:
    return isinstance(value, bool)


def _is_count(value: object) -> bool:
    # `isinstance` would let a bool pass.
    return value is None or (type(value) is int and value > 0)


def _is_duration(value: object) -> bool:
    return _is_count(value) or (type(value) is float and value > 0)


def _is_path(value: object) -> bool:
    return isinstance(value, str | Path | None) and value != ""


def _is_function(value: object) -> bool:
    return value is None or (callable(value) and not isinstance(value, type))


def _is_weight(value: object) -> bool:
    if isinstance(value, str):
        return value in ("samples", "tokens", "sum")
    return _is_function(value)


# Each type that an option is declared with has a check, which returns the value to keep.
_CHECKS: dict[object, Callable[[str, object], object]] = {
    bool: partial(_check, "True or False", _is_bool),
    int | None: partial(_check, "a positive int or None", _is_count),
    float | None: partial(_check, "a positive float or None", _is_duration),
    str | Path | None: partial(_check, "a directory's path", _is_path),
    str | Sequence[str]: _check_patterns,
    Weight | None: partial(_check, '"samples", "tokens", "sum" or a function', _is_weight),
    Split | None: partial(_check, "a function or a callable instance", _is_function),
}
