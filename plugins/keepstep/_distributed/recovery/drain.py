"""Works out which dummy collectives drain the process groups after an abandoned step. No communication."""

import graphlib
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from keepstep._distributed.log.progress import Collective, GroupId

UNEVEN = ("alltoall_", "alltoall_base_")  # a dummy for one of these depends on what every peer has issued
_Key = tuple[GroupId, int]
Issuers = dict[int, Collective]  # by their place in the group


class Backlog(NamedTuple):
    """The collectives that only some members of their groups have issued."""

    issued: dict[_Key, Issuers]
    order: set[tuple[_Key, _Key]]  # the earlier, and the later


def own_backlog(
    ahead: Sequence[Collective], places: Mapping[GroupId, int], first_owed: Sequence[_Key]
) -> Backlog:
    """From what one rank has issued beyond its slowest peers, and the next that it owes in each group."""
    keys = [(each.group_id, each.number) for each in ahead]
    issued = {(c.group_id, c.number): {places[c.group_id._replace(pair=())]: c} for c in ahead}
    # The rank may be blocked in what it has issued, so that must come before what it owes.
    pairs = [*itertools.pairwise(keys), *itertools.product(keys[-1:], first_owed)]
    # Two ranks may well send before they receive, so a pair says nothing of order.
    return Backlog(issued, {(a, b) for a, b in pairs if a != b and not (a[0].pair and b[0].pair)})


def merge_backlogs(one: Backlog, other: Backlog) -> Backlog:
    issued = one.issued | other.issued
    for key in one.issued.keys() & other.issued.keys():
        if next(iter(issued[key].values())).operator in UNEVEN:
            issued[key] = one.issued[key] | other.issued[key]
    return Backlog(issued, one.order | other.order)


def plan(backlog: Backlog) -> list[Issuers]:
    """In an order that cannot deadlock. Each rank issues those that it has not."""
    graph: dict[_Key, list[_Key]] = {key: [] for key in sorted(backlog.issued)}
    for earlier, later in backlog.order:
        graph.setdefault(later, []).append(earlier)
    for group_id, number in backlog.issued:
        graph[group_id, number].append((group_id, number - 1))
    try:
        ordered = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError:  # asynchronous collectives, issued in different orders
        ordered = sorted(backlog.issued, key=lambda key: key[1])
    return [backlog.issued[key] for key in ordered if key in backlog.issued]


def dummy(issued: Mapping[int, Collective], place: int, size: int) -> Collective:
    """The counterpart, for the member at `place`, of what its peers have issued."""
    model = next(iter(issued.values()))
    operator, tensors, options = model.operator, model.tensors, model.options
    is_root = options.get("root_rank") == place
    peers = list(map(issued.get, range(size))) if operator in UNEVEN else []
    if operator in ("send", "recv_"):
        operator = "recv_" if operator == "send" else "send"
    elif operator == "allgather_":
        tensors = [tensors[0], [tensors[0][0][place]]]
    elif operator == "reduce_scatter_":
        tensors = [[tensors[1][0][place]], tensors[1]]
    elif operator == "gather_":
        tensors = [[tensors[1] * size] if is_root else [], tensors[1]]
    elif operator == "scatter_":
        tensors = [tensors[0], [tensors[0] * size] if is_root else []]
    elif operator == "alltoall_":
        like = tensors[0][0]  # between two debtors any shape will do, as long as both use it
        tensors = [[peer.tensors[side][place] if peer else like for peer in peers] for side in (1, 0)]
    elif operator == "alltoall_base_":
        rows = [[_rows(peer, side, place, size) for peer in peers] for side in (1, 0)]
        if not any(any(c.options.values()) for c in issued.values()):
            return model  # equal splits
        tensors = [tensors[i]._replace(shape=(sum(rows[i]), *tensors[i].shape[1:])) for i in range(2)]
        options = {"output_split_sizes": rows[0], "input_split_sizes": rows[1]}
    return model._replace(operator=operator, tensors=tensors, options=options)


def _rows(peer: Collective | None, side: int, place: int, size: int) -> int:
    """How many rows a peer receives from `place` (side 0) or sends to it (side 1)."""
    if peer is None:
        return 0
    splits = peer.options[("output_split_sizes", "input_split_sizes")[side]]
    return int(splits[place] if splits else peer.tensors[side].shape[0] // size)
