"""The arguments of each callback, shared by both trainers, and which request for a guard wins.

Discovery imports this module inside `Trainer()`, so it stays light.
"""

import enum
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from keepstep._errors import ConfigurationError
from keepstep._report import suggestion

Option = bool | dict[str, Any]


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


class Settings:
    """Something in a trainer's callback list that asks for guards."""

    _requests: Sequence[Request] = ()


class GuardSettings(Settings):
    _guard_name: ClassVar[str]

    def __init__(self) -> None:
        self._ask()

    def _ask(self, **options: Any) -> None:
        self._requests = [Request(self._guard_name, options, Origin.NAMED)]


class TrainModeSettings(GuardSettings):
    _guard_name = "TrainMode"

    def __init__(self, *, keep_eval: str | Sequence[str] = ()) -> None:
        """
        Args:
            keep_eval: Names or shell-style patterns of modules to hold in eval mode, with their contents.
        """
        self._ask(keep_eval=_patterns("keep_eval", keep_eval))


class LossCycleGuardSettings(GuardSettings):
    _guard_name = "LossCycleGuard"


class SyncHooksSettings(GuardSettings):
    _guard_name = "SyncHooks"


class AutoMicrobatchSettings(GuardSettings):
    _guard_name = "AutoMicrobatch"

    def __init__(
        self,
        *,
        split: Callable[[Any, int], Sequence[Any]] | None = None,
        weight: Callable[[Any], Any] | None = None,
        grow_after: int | None = None,
        vote_each_collective: bool = False,
    ) -> None:
        """
        Args:
            split: `split(batch, size)` returns the batch in parts of at most `size` samples.
            weight: `weight(part)` says how much a part counts. By default, its number of samples.
            grow_after: Doubles the size after this many batches with no failure. By default it never grows.
            vote_each_collective: Slower, but no rank ever computes on a failed peer's zeros.
        """
        self._ask(
            split=_function("split", split),
            weight=_function("weight", weight),
            grow_after=_positive("grow_after", grow_after, int),
            vote_each_collective=_flag("vote_each_collective", vote_each_collective),
        )


class LockstepSettings(GuardSettings):
    _guard_name = "Lockstep"

    def __init__(self, *, skip_non_finite: bool = False) -> None:
        """
        Args:
            skip_non_finite: Treats a NaN or infinite loss as no loss. Costs a device sync on each pass.
        """
        self._ask(skip_non_finite=_flag("skip_non_finite", skip_non_finite))


class ParameterGuardSettings(GuardSettings):
    _guard_name = "ParameterGuard"

    def __init__(self, *, keep_unsharded: str | Sequence[str] = ()) -> None:
        """
        Args:
            keep_unsharded: Names or patterns of parameters or modules that stay whole under ZeRO-3.
        """
        self._ask(keep_unsharded=_patterns("keep_unsharded", keep_unsharded))


class ElasticResumeSettings(GuardSettings):
    _guard_name = "ElasticResume"

    def __init__(
        self, *, convert_dir: str | Path | None = None, max_concurrent_loads: int | None = None
    ) -> None:
        """
        Args:
            convert_dir: Where converted copies go. By default `keepstep_converted` in the root directory.
            max_concurrent_loads: How many ranks of a node read a single-file checkpoint at once.
        """
        self._ask(
            convert_dir=_path("convert_dir", convert_dir),
            max_concurrent_loads=_positive("max_concurrent_loads", max_concurrent_loads, int),
        )


class HangReportSettings(GuardSettings):
    _guard_name = "HangReport"

    def __init__(
        self,
        *,
        report_dir: str | Path | None = None,
        slow_after: float | None = 120,
        check_drift_every: int | None = 500,
    ) -> None:
        """
        Args:
            report_dir: Where the report's file goes. By default, the trainer's own directory.
            slow_after: After so many seconds of waiting for a rank, logs where it is. It is never stopped.
            check_drift_every: Compares the replicated parameters of the ranks every so many batches.
        """
        self._ask(
            report_dir=_path("report_dir", report_dir),
            slow_after=_positive("slow_after", slow_after, float, int),
            check_drift_every=_positive("check_drift_every", check_drift_every, int),
        )


_BY_OPTION: dict[str, type[GuardSettings]] = {
    "loss_cycle_guard": LossCycleGuardSettings,
    "train_mode": TrainModeSettings,
    "auto_microbatch": AutoMicrobatchSettings,
    "lockstep": LockstepSettings,
    "parameter_guard": ParameterGuardSettings,
    "elastic_resume": ElasticResumeSettings,
    "hang_report": HangReportSettings,
    "sync_hooks": SyncHooksSettings,
}


class KeepStepSettings(Settings):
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
    ) -> None:
        """Each option is True, False, or a dict of that guard's arguments.

        Args:
            train_mode: See `TrainMode`.
            loss_cycle_guard: See `LossCycleGuard`.
            auto_microbatch: See `AutoMicrobatch`.
            lockstep: See `Lockstep`.
            parameter_guard: See `ParameterGuard`.
            elastic_resume: See `ElasticResume`.
            hang_report: See `HangReport`.
        """
        self._requests = bundle(
            train_mode=train_mode,
            loss_cycle_guard=loss_cycle_guard,
            auto_microbatch=auto_microbatch,
            lockstep=lockstep,
            parameter_guard=parameter_guard,
            elastic_resume=elastic_resume,
            hang_report=hang_report,
        )


def bundle(**options: object) -> list[Request]:
    requests = []
    for option, value in options.items():
        kind = _BY_OPTION[option]
        if not isinstance(value, bool | Mapping):
            raise ConfigurationError(
                f"{option}= takes True, False or a dict of {kind._guard_name}'s arguments, not {value!r}."
            )
        arguments = dict(value) if isinstance(value, Mapping) else {}
        known = list(inspect.signature(kind).parameters)
        for key in arguments:
            if key not in known:
                hint = suggestion(str(key), known) if known else "It takes none."
                raise ConfigurationError(f"{kind._guard_name} has no argument {key!r}. {hint}")
        checked = kind(**arguments)._requests[0].options
        requests.append(Request(kind._guard_name, None if value is False else checked, Origin.BUNDLE))
    return requests


def winning_requests(callbacks: Iterable[object]) -> dict[str, Request]:
    """One request for each guard that is on."""
    requests = [request for c in callbacks if isinstance(c, Settings) for request in c._requests]
    winners: dict[str, Request] = {}
    for request in sorted(requests, key=lambda request: -request.origin):
        winner = winners.setdefault(request.name, request)
        if winner.origin is request.origin and winner.options != request.options:
            raise ConfigurationError(
                f"{request.name} is set up twice, with {winner.options} and with {request.options}. "
                "Keep one of the two callbacks."
            )
    return {name: request for name, request in winners.items() if request.options is not None}


def _patterns(argument: str, value: object) -> tuple[str, ...]:
    patterns = (value,) if isinstance(value, str) else value
    if isinstance(patterns, Sequence | set | frozenset) and all(p and isinstance(p, str) for p in patterns):
        # The order of a set differs between processes, and the ranks compare their settings.
        return tuple(patterns if isinstance(patterns, Sequence) else sorted(patterns))
    raise ConfigurationError(
        f"{argument}= takes names or patterns, such as ['teacher', 'encoder.layers.*.norm'], "
        f"not a {type(value).__name__}: {value!r:.80}"
    )


def _function(argument: str, value: object) -> object:
    if value is not None and (not callable(value) or isinstance(value, type)):
        raise ConfigurationError(f"{argument}= takes a function or a callable instance, not {value!r:.80}.")
    return value


def _positive(argument: str, value: Any, *kinds: type) -> object:
    if value is not None and not (type(value) in kinds and value > 0):
        raise ConfigurationError(
            f"{argument}= takes a positive {kinds[0].__name__} or None, not {value!r:.80}."
        )
    return value


def _flag(argument: str, value: object) -> object:
    if not isinstance(value, bool):
        raise ConfigurationError(f"{argument}= takes True or False, not {value!r:.80}.")
    return value


def _path(argument: str, value: object) -> str | None:
    if value is not None and not (value and isinstance(value, str | Path)):
        raise ConfigurationError(f"{argument}= takes the path of a directory, not {value!r:.80}.")
    return None if value is None else str(value)
