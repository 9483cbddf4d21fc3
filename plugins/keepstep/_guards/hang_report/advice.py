"""Picks the remedy for a hang from what the ranks' stacks and collectives show."""

from collections.abc import Collection, Mapping

from keepstep._distributed.log.mismatches import SAME_ORDER, CallSite, advice_on_arguments
from keepstep._distributed.log.progress import History, first_mismatch, ranks_in
from keepstep._guards.hang_report.diagnosis import RankState
from keepstep._guards.hang_report.stacks import Activity, StackSummary
from keepstep._report import rank_ranges
from keepstep._step import Advice, Branch, Host

# The user of any trainer may call these functions of torch and torchmetrics. A host adds its trainer's own.
_LIBRARY_CALLS = {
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
    """Gives the last line of a hang report. Its rules go from causes to what may only be their effects."""

    def __init__(self, host: Host | None, has_lockstep: bool) -> None:
        """A script's own loop has no `host`, and no place for a callback."""
        self._trainers = Advice()
        self._mends_divergence = "See keepstep.loop.Guarded."
        if host is not None:
            self._trainers = host.spec.advice
            self._mends_divergence = "Add Lockstep()."
        self._has_lockstep = has_lockstep

    def advice(self, states: Mapping[RankState, int], history: History) -> str:
        """Takes the ranks in each state. If the facts select no remedy, it says only what always holds."""
        stacks = [state.stack for state in states]
        calls = {CallSite(issued.signature, issued.line) for issued in first_mismatch(history)}
        candidates = [
            _on_differing_branch(states, running=frozenset()),
            advice_on_arguments(calls),
            self._on_users_calls(stacks),
            self._on_loop(states),
            self._on_uneven_work(stacks),
        ]
        return next((advice for advice in candidates if advice), SAME_ORDER)

    def _on_users_calls(self, stacks: list[StackSummary]) -> str:
        """Advises on a collective call that the user's code has made on some ranks only."""
        outside = [stack.called for stack in stacks if stack.activity is Activity.MODEL_OUTSIDE_STEP]
        if outside and all(
            "_call_impl" in called and called.isdisjoint(_LIBRARY_CALLS) for called in outside
        ):
            return _OUTSIDE_A_STEP
        by_function = {**self._trainers.for_user_calls, **_LIBRARY_CALLS}
        found = _on_some_stacks([stack.called for stack in stacks], by_function)
        if not found:
            return ""
        if len(found) > 1:
            return SAME_ORDER  # Two such calls leave it open which of them is the mistake.
        return found[0]

    def _on_loop(self, states: Mapping[RankState, int]) -> str:
        """Advises on ranks that have come to different points of the trainer's loop."""
        looping = [state.stack.looping for state in states]
        found = _on_some_stacks(looping, self._trainers.for_trainer_calls)
        activities = {state.stack.activity for state in states}
        if Activity.OWN_COLLECTIVE in activities:
            # A collective of the user's is the likelier cause, and its rank has merely not come as far.
            if len(activities) > 1 and not found:
                return f"{SAME_ORDER} Look for one under an `if`."
            return SAME_ORDER
        advice = _on_differing_branch(states, running=frozenset().union(*looping))
        if advice or not found:
            return advice
        return found[0]

    def _on_uneven_work(self, stacks: list[StackSummary]) -> str:
        """Advises on ranks that have different numbers of batches, or skip different modules."""
        have_ended = [stack.has_ended_run for stack in stacks]
        if any(have_ended) and not all(have_ended):
            if self._has_lockstep:
                return "Some ranks have ended the run."
            return "Some ranks have ended the run. For uneven data, add Lockstep()."
        is_in_model = any(stack.activity is Activity.MODEL_IN_STEP for stack in stacks)
        if is_in_model and not self._has_lockstep:
            return f"{_DIVERGENCE} {self._mends_divergence}"
        return ""


def _on_some_stacks(stacks: list[frozenset[str]], by_function: Mapping[str, str]) -> list[str]:
    """For each stack, takes the advice on the first listed function that it has and another lacks."""
    uneven = [name for name in by_function if not all(name in stack for stack in stacks)]
    firsts = {next((name for name in uneven if name in stack), None) for stack in stacks}
    return [by_function[name] for name in uneven if name in firsts]


def _on_differing_branch(states: Mapping[RankState, int], running: Collection[str]) -> str:
    """The advice of the first of the host's branches on which the ranks differ.

    A branch that matters only inside some function counts only if that is among the `running` ones.
    """
    for branches in zip(*(state.branches for state in states), strict=False):
        first: Branch = branches[0]
        if first.inside and first.inside not in running:
            continue
        if len({branch.value for branch in branches}) > 1:
            taking = []
            for branch, ranks in zip(branches, states.values(), strict=True):
                if branch.value:
                    taking += ranks_in(ranks)
            return first.advice.replace("{ranks}", rank_ranges(taking))
    return ""
