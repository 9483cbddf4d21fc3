"""Works out which dummy collectives drain the process groups, and in what order."""

import graphlib
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keepstep._distributed.log.collectives import ALL_TO_ALLS, Collective, GroupId, Membership, TensorSpec

# This names one collective by its group and its number there.
Key = tuple[GroupId, int]
# These are the calls that members have made of one collective, by their group ranks.
MemberCalls = dict[int, Collective]

# An all-to-all has these two tensor arguments, each with its option of split sizes.
_OUTPUT = 0
_INPUT = 1
_SPLIT_SIZES = ("output_split_sizes", "input_split_sizes")


class Backlog(NamedTuple):
    """The collectives that only some members of their groups have issued."""

    issued: dict[Key, MemberCalls]
    order: set[tuple[Key, Key]]  # In each pair, the first must be issued before the second.


def any_call(calls: Mapping[int, Collective]) -> Collective:
    return next(iter(calls.values()))


def own_backlog(
    ahead: Sequence[Collective], groups: Mapping[GroupId, Membership], first_owed: Sequence[Key]
) -> Backlog:
    """One rank's share of the backlog.

    `ahead` is what the rank has issued beyond its slowest peers. `first_owed` has its next collective in each
    group where it is behind.
    """
    issued = {}
    keys = []
    for collective in ahead:
        key = (collective.group_id, collective.number)
        issued[key] = {groups[collective.group_id.whole()].group_rank: collective}
        keys.append(key)

    pairs = list(itertools.pairwise(keys))
    if keys:
        # The rank may be blocked in the last that it has issued, so that must come before all that it owes.
        pairs += [(keys[-1], owed) for owed in first_owed]
    order = set()
    for earlier, later in pairs:
        # Two ranks may well both send before they receive, so sends and receives have no order among them.
        are_point_to_point = bool(earlier[0].pair) and bool(later[0].pair)
        if earlier != later and not are_point_to_point:
            order.add((earlier, later))
    return Backlog(issued, order)


def merge_backlogs(one: Backlog, other: Backlog) -> Backlog:
    """Keeps one member's call of each collective. Only a dummy for an all-to-all needs them all."""
    issued = one.issued | other.issued
    for key in one.issued.keys() & other.issued.keys():
        if any_call(issued[key]).operator in ALL_TO_ALLS:
            issued[key] = one.issued[key] | other.issued[key]
    return Backlog(issued, one.order | other.order)


def plan_drain(backlog: Backlog) -> list[MemberCalls]:
    """Puts the backlog in an order that cannot deadlock. Each rank then issues those that it lacks."""
    predecessors: dict[Key, list[Key]] = {key: [] for key in sorted(backlog.issued)}
    for earlier, later in backlog.order:
        predecessors.setdefault(later, []).append(earlier)
    for group_id, number in backlog.issued:
        predecessors[group_id, number].append((group_id, number - 1))
    try:
        ordered = list(graphlib.TopologicalSorter(predecessors).static_order())
    except graphlib.CycleError:
        # Ranks have issued asynchronous collectives in different orders. Only each group's own order holds.
        ordered = sorted(backlog.issued, key=lambda key: key[1])
    return [backlog.issued[key] for key in ordered if key in backlog.issued]


def dummy_for(calls: Mapping[int, Collective], member: Membership) -> Collective:
    """The call with which `member` completes a collective that its peers have issued."""
    peers_call = any_call(calls)
    operator = peers_call.operator
    if operator == "send":
        return peers_call._replace(operator="recv_")
    if operator == "recv_":
        return peers_call._replace(operator="send")
    if operator == "alltoall_":
        return _all_to_all_of_lists(calls, member)
    if operator == "alltoall_base_":
        return _all_to_all_of_rows(calls, member)
    if operator not in ("allgather_", "reduce_scatter_", "gather_", "scatter_"):
        return peers_call

    # In these four, a member's own tensor, or whether it passes a list at all, depends on its group rank.
    outputs, inputs = peers_call.tensors
    is_root = peers_call.options.get("root_rank") == member.group_rank
    if operator == "allgather_":
        inputs = [outputs[0][member.group_rank]]
    elif operator == "reduce_scatter_":
        outputs = [inputs[0][member.group_rank]]
    elif operator == "gather_":
        outputs = []
        if is_root:
            outputs = [inputs * member.size]
    else:
        inputs = []
        if is_root:
            inputs = [outputs * member.size]
    return peers_call._replace(tensors=[outputs, inputs])


def _all_to_all_of_lists(calls: Mapping[int, Collective], member: Membership) -> Collective:
    """The member receives what each peer sends to it, and sends what each peer expects from it."""
    peers_call = any_call(calls)
    outputs: list[TensorSpec] = []
    inputs: list[TensorSpec] = []
    for peer in range(member.size):
        if peer in calls:
            outputs.append(calls[peer].tensors[_INPUT][member.group_rank])
            inputs.append(calls[peer].tensors[_OUTPUT][member.group_rank])
        else:
            # That peer issues a dummy too. Any shape will do between the two, as long as both pick the same.
            outputs.append(peers_call.tensors[_OUTPUT][0])
            inputs.append(peers_call.tensors[_OUTPUT][0])
    return peers_call._replace(tensors=[outputs, inputs])


def _all_to_all_of_rows(calls: Mapping[int, Collective], member: Membership) -> Collective:
    """Does the same for `all_to_all_single`. Two members that both issue dummies exchange no rows."""
    peers_call = any_call(calls)
    if not any(any(call.options.values()) for call in calls.values()):
        return peers_call  # No peer has given split sizes, so all members split equally.
    received = [_rows(calls.get(peer), _INPUT, member) for peer in range(member.size)]
    sent = [_rows(calls.get(peer), _OUTPUT, member) for peer in range(member.size)]
    output, source = peers_call.tensors
    tensors = [_with_rows(output, sum(received)), _with_rows(source, sum(sent))]
    options = {"output_split_sizes": received, "input_split_sizes": sent}
    return peers_call._replace(tensors=tensors, options=options)


def _rows(peers_call: Collective | None, argument: int, member: Membership) -> int:
    """How many rows of a peer's output come from `member`, or how many of its input go there."""
    if peers_call is None:
        return 0
    splits = peers_call.options[_SPLIT_SIZES[argument]]
    if splits:
        return int(splits[member.group_rank])
    return int(peers_call.tensors[argument].shape[0]) // member.size


def _with_rows(spec: TensorSpec, rows: int) -> TensorSpec:
    return spec._replace(shape=(rows, *spec.shape[1:]))
