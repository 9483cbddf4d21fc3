"""Picks the remedy for a hang from what the ranks' stacks and collectives show. No communication."""

from collections.abc import Iterator, Mapping

from keepstep._distributed.log.mismatches import SAME_ORDER, CallSite, advice_on_arguments
from keepstep._distributed.log.progress import History, first_mismatch, ranks_in, union
from keepstep._guards.hang_report.diagnosis import RankState
from keepstep._guards.hang_report.stacks import Activity
from keepstep._report import rank_ranges
from keepstep._step import Host

# As a host's advice `for_user_calls`, for the libraries that any trainer's user may call.
_CALLED = {
    "_sync_dist": "A metric's compute() is collective: call it on all ranks, or set sync_on_compute=False.",
    "state_dict": "state_dict() of a sharded model is collective: call it on every rank.",
    "summon_full_params": "summon_full_params is collective: enter it on every rank.",
}
_OUTSIDE_A_STEP = (
    "Outside a step, a sharded model must take the same path on all ranks. Call it, or generate(), on every "
    "rank and equally often, as synced_gpus=True does."
)
_DIVERGENCE = "The ranks took different paths through the model, or have different numbers of batches."


class Advisor:
    def __init__(self, host: Host, has_lockstep: bool) -> None:
        self._host, self._has_lockstep = host, has_lockstep

    def advice(self, places: Mapping[RankState, int], history: History) -> str:
        """Takes the ranks at each place. If the facts select no remedy, says only what always holds."""
        return next(filter(None, self._candidates(places, history)), SAME_ORDER)

    def _candidates(self, places: Mapping[RankState, int], history: History) -> Iterator[str]:
        """A cause comes before what may be its effect."""
        wheres = [place.stack for place in places]
        activities = {where.activity for where in wheres}
        yield _differing_branch(places, with_inner=False)
        yield advice_on_arguments({CallSite(each.signature, each.line) for each in first_mismatch(history)})
        called = _on_some_ranks(
            [where.called for where in wheres], {**self._host.spec.advice.for_user_calls, **_CALLED}
        )
        outside = {where.called for where in wheres if where.activity is Activity.MODEL_OUTSIDE_STEP}
        if outside and all(
            functions.isdisjoint(_CALLED) and "_call_impl" in functions for functions in outside
        ):
            yield _OUTSIDE_A_STEP
        if called:  # two such calls leave it open which is the stray one
            yield called[0] if len(called) == 1 else SAME_ORDER
        by_loop = _on_some_ranks(
            [where.looping for where in wheres], self._host.spec.advice.for_trainer_calls
        )
        if Activity.OWN_COLLECTIVE in activities:
            is_alone = len(activities) > 1 and not by_loop
            yield SAME_ORDER + " Look for one under an `if`." * is_alone
        yield _differing_branch(places, with_inner=True)
        yield from by_loop
        has_ended = 0 < sum(where.has_ended_run for where in wheres) < len(wheres)
        if has_ended:
            yield "Some ranks have ended the run." + " For uneven data, add Lockstep()." * (
                not self._has_lockstep
            )
        if Activity.MODEL_IN_STEP in activities and not self._has_lockstep:
            yield f"{_DIVERGENCE} Add Lockstep()."


def _on_some_ranks(stacks: list[frozenset[str]], by_function: Mapping[str, str]) -> list[str]:
    """For each stack, the advice on its first listed function that is not on all stacks."""
    uneven = [name for name in by_function if not all(name in stack for stack in stacks)]
    firsts = {next((name for name in uneven if name in stack), None) for stack in stacks}
    return [by_function[name] for name in uneven if name in firsts]


def _differing_branch(places: Mapping[RankState, int], with_inner: bool) -> str:
    for branches in zip(*(place.branches for place in places), strict=False):
        advice, _, inside = branches[0]
        matters = not inside or (with_inner and any(inside in place.stack.looping for place in places))
        if matters and len({branch.value for branch in branches}) > 1:
            ranks = union(
                ranks for branch, ranks in zip(branches, places.values(), strict=True) if branch.value
            )
            return str(advice).replace("{ranks}", rank_ranges(ranks_in(ranks)))
    return ""
