"""Describes where each rank is, and decides from that whether they can ever go on. No communication."""

import itertools
import linecache
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import NamedTuple

from torch import nn

from keepstep._distributed.c10d.operators import OPERATORS, VOTE
from keepstep._distributed.drain import Collective, GroupId, Position, Spec, members
from keepstep._frames import calling_module, is_library, outwards, package
from keepstep._report import rank_table

_WAITING_MODULES = ("torch.distributed.distributed_c10d", "torch.nn.parallel.", "keepstep._distributed.c10d.")
_WAITING_WORDS = ("wait(", "wait_tensor(", "run_backward(")
_COLLECTIVE_CALLS = ("all_", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")
_ENTRY_POINTS = ("fit", "train", "validate", "test", "predict", "eval", "backward", "_wrapped_call_impl")
_SAME_SIZE = ("allreduce_", "broadcast_", "reduce_", "_allgather_base_", "_reduce_scatter_base_")
_A_VOTE_AND_ITS_DUMMY = {OPERATORS[VOTE].label, OPERATORS["alltoall_base_"].label}
# The first whose function is on some ranks' stacks, and not on all.
_ADVICE = {
    "save_checkpoint": "save_checkpoint is collective: call it on every rank, not under `is_global_zero`.",
    "log_dir": "trainer.log_dir is collective: read it on every rank, or use default_root_dir.",
    "_sync_dist": "A metric's compute() is collective: call it on all ranks, or set sync_on_compute=False.",
    "log": "sync_dist=True is collective: log the key on every rank, or pass rank_zero_only=True.",
    "_get_cache": "A key that is logged with sync_dist=True, or a Metric, must be logged on every rank.",
    "end_together": "Some ranks have ended the run. Set should_stop on all of them.",
    "state_dict": "state_dict() of a sharded model is collective: call it on every rank.",
    "summon_full_params": "summon_full_params is collective: enter it on every rank.",
    "generate": "generate() on a sharded model is collective: call it on all ranks, or in a Lockstep step.",
}
_BY_HAND = "Every rank must make the same collective calls in the same order. Look for one under an `if`."
_DIVERGENCE = "The ranks took different paths through the model, or have different numbers of batches."
_OFFERS = {_ADVICE["end_together"]: " For uneven data, add Lockstep().", _DIVERGENCE: " Add Lockstep()."}


class Whereabouts(NamedTuple):
    text: str
    functions: frozenset[str]  # of the libraries on the stack, to pick the advice by
    is_by_hand: bool  # the user's code has called for the collective itself


def is_waiting(frame: FrameType) -> bool:
    """Whether the host is blocked on a collective, and not merely busy in one long call."""
    if str(frame.f_globals.get("__name__")).startswith(_WAITING_MODULES):
        return True
    if frame.f_globals.get("__name__") == "deepspeed.utils.nvtx" and frame.f_back:  # it wraps a handle's wait
        return frame.f_back.f_code.co_name == "wait"
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return any(word in line for word in _WAITING_WORDS)


def _name(frame: FrameType) -> str:
    owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
    return frame.f_code.co_name if owner is None else f"{type(owner).__name__}.{frame.f_code.co_name}"


def _is_public(frame: FrameType) -> bool:
    is_inner = frame.f_code.co_name.startswith(("_", "<", "wrap", "decorate", "inner", "launch"))
    return not is_inner and "keepstep" not in package(frame)


def _unit_in_backward(stack: list[FrameType], names: Mapping[nn.Module, str]) -> str:
    """An engine's hooks hold the unit that they work on. On a GPU they run on another thread."""
    for frame in itertools.takewhile(lambda frame: frame.f_code.co_name != "_engine_run_backward", stack):
        values = frame.f_locals.values() if package(frame) in ("torch", "deepspeed") else ()
        for value in list(values):
            module = next(iter(value.modules), None) if type(value).__name__ == "FSDPParamGroup" else value
            if isinstance(module, nn.Module) and names.get(module):
                return f"{names[module]}, "
    return ""


def whereabouts(frame: FrameType, names: Mapping[nn.Module, str], directory: str) -> Whereabouts:
    stack = list(outwards(frame))
    functions = frozenset(outer.f_code.co_name for outer in stack if is_library(outer))
    parts, is_by_hand = [], False
    if "_engine_run_backward" in functions:
        parts.append(f"{_unit_in_backward(stack, names)}backward")
    elif (module := calling_module(names, frame)) != "the step":
        parts.append(f"{module}, forward")
    depth = next((depth for depth, outer in enumerate(stack) if not is_library(outer)), None)
    if depth is not None:
        user, calls = stack[depth], [outer for outer in reversed(stack[:depth]) if _is_public(outer)]
        file = user.f_code.co_filename.removeprefix(directory + os.sep)
        shown = calls[:1]
        is_by_hand = bool(calls) and calls[0].f_code.co_name.startswith(_COLLECTIVE_CALLS)
        if calls and calls[0].f_code.co_name in _ENTRY_POINTS:  # which says little, so add what it is doing
            shown += [outer for outer in calls[1:] if package(outer) == package(calls[0])][-1:]
        parts.append(" > ".join([f"{file}:{user.f_lineno} {user.f_code.co_name}", *map(_name, shown)]))
    return Whereabouts("   ".join(parts), functions, is_by_hand)


class Report(NamedTuple):
    step: int
    position: Position
    recent: list[Collective]
    is_blocked: bool
    where: Whereabouts


def awaited(reports: Mapping[int, Report]) -> dict[int, set[int]]:
    """For each blocked rank, those that have not yet issued a collective that it has."""
    waits: dict[int, set[int]] = {rank: set() for rank, report in reports.items() if report.is_blocked}
    for group_id, ranks in members({rank: report.position for rank, report in reports.items()}).items():
        counts = {rank: reports[rank].position.counts.get(group_id, 0) for rank in ranks.values()}
        behind = {count: {rank for rank in counts if counts[rank] < count} for count in set(counts.values())}
        for rank in counts.keys() & waits.keys():
            waits[rank] = waits[rank] | behind[counts[rank]] if waits[rank] else behind[counts[rank]]
    return waits


def _wait_in_a_circle(reports: Mapping[int, Report]) -> bool:
    waits = awaited(reports)
    stuck = set(waits)
    while free := {rank for rank in stuck if waits[rank].isdisjoint(stuck)}:
        stuck -= free
    return bool(stuck)


def _signature(collective: Collective) -> str:
    label, first = OPERATORS[collective.operator].label, collective.tensors[0]
    spec: Spec = first[0] if isinstance(first, list) and first else first
    if collective.operator not in _SAME_SIZE or spec.sparse_dims:
        return label
    return f"{label} of {math.prod(spec.shape)} {str(spec.dtype).removeprefix('torch.')}"


def _first_mismatch(reports: Mapping[int, Report]) -> dict[int, str]:
    """What each rank issued at the first place where two differ. Under NCCL the hosts have moved on since."""
    issued: dict[tuple[int, GroupId], dict[int, str]] = defaultdict(dict)
    for rank, report in reports.items():
        for collective in report.recent:
            if not collective.group_id.pair:
                issued[collective.number, collective.group_id][rank] = _signature(collective)
    kinds = {key: set(by_rank.values()) for key, by_rank in issued.items()}
    differing = [key for key in kinds if len(kinds[key]) > 1 and kinds[key] != _A_VOTE_AND_ITS_DUMMY]
    return issued[min(differing)] if differing else {}


def table(reports: Mapping[int, Report], ranks: Iterable[int], doing: Mapping[int, str]) -> str:
    def activity(rank: int) -> str:
        recent = reports[rank].recent if reports[rank].is_blocked else []
        return doing.get(rank, OPERATORS[recent[-1].operator].label if recent else "running")

    width = max(map(len, map(activity, ranks := list(ranks)))) + 3
    return rank_table({rank: f"{activity(rank):{width}}{reports[rank].where.text}" for rank in ranks})


def deadlock(
    reports: Mapping[int, Report], offers_lockstep: bool = True, own_advice: Mapping[str, str] = {}
) -> str | None:
    """None while some rank may yet release the others, however long it takes. `own_advice` is the host's."""
    doing = _first_mismatch(reports)
    if not (any(reports[rank].is_blocked for rank in doing) or _wait_in_a_circle(reports)):
        return None
    if len({label.split()[0] for label in doing.values()}) > 1:
        doing = {rank: label.split()[0] for rank, label in doing.items()}
    steps = sorted({report.step for report in reports.values()})
    when = f"step {steps[0]}" if len(steps) == 1 else f"steps {steps[0]} to {steps[-1]}"
    headline = f"Ranks disagree at {when}, and none of them can go on."
    advice = _advice(reports, {**own_advice, **_ADVICE, **own_advice})
    advice += _OFFERS.get(advice, "") * offers_lockstep
    return "\n".join([headline, table(reports, reports, doing), advice])


def _advice(reports: Mapping[int, Report], by_function: Mapping[str, str]) -> str:
    places = [report.where for report in reports.values()]
    for function, advice in by_function.items():
        if 0 < sum(function in place.functions for place in places) < len(places):
            return advice
    engines = {"_engine_run_backward", "unshard", "fetch_sub_module"}
    is_in_engine = any(engines & place.functions for place in places)
    return _DIVERGENCE if is_in_engine and not any(place.is_by_hand for place in places) else _BY_HAND
