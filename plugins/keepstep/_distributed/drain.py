"""Works out which dummy collectives drain the process groups after an abandoned step. No communication."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class GroupId(NamedTuple):
    """Names a process group, or a pair within one, alike on all ranks."""

    name: str
    first_rank: int
    pair: tuple[int, ...] = ()  # for send and recv: sender, receiver and tag


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    on_cpu: bool
    sparse_dims: int


class Collective(NamedTuple):
    group_id: GroupId
    number: int
    operator: str
    tensors: list[Any]  # a Spec, or nested lists of them, for each tensor argument
    options: dict[str, Any]


class Position(NamedTuple):
    """How far one rank has come."""

    counts: dict[GroupId, int]
    places: dict[GroupId, int]


def members(positions: Mapping[int, Position]) -> dict[GroupId, dict[int, int]]:
    """For each process group, the global rank at each of its places."""
    found: dict[GroupId, dict[int, int]] = defaultdict(dict)
    for rank, position in positions.items():
        for group_id, place in position.places.items():
            found[group_id][place] = rank
    for group_id in {key for position in positions.values() for key in position.counts if key.pair}:
        group = found[group_id._replace(pair=())]
        found[group_id] = {place: group[place] for place in group_id.pair[:2] if place in group}
    return dict(found)


def common_counts(positions: Mapping[int, Position]) -> dict[GroupId, int]:
    """For each process group whose members differ, how many collectives all of them have issued."""
    groups = members(positions).items()
    counts = {key: {positions[rank].counts.get(key, 0) for rank in ranks.values()} for key, ranks in groups}
    return {key: min(numbers) for key, numbers in counts.items() if len(numbers) > 1}


def plan(
    positions: Mapping[int, Position], ahead: Mapping[int, Sequence[Collective]]
) -> dict[int, list[Collective]]:
    """What each rank owes, in an order that cannot deadlock. `ahead` is what lies beyond `common_counts`."""
    group_ids = members(positions)
    issued: dict[tuple[GroupId, int], dict[int, Collective]] = defaultdict(dict)
    order: graphlib.TopologicalSorter[tuple[GroupId, int]] = graphlib.TopologicalSorter()
    last = {}
    for rank, collectives in ahead.items():
        keys = [(collective.group_id, collective.number) for collective in collectives]
        for key, collective in zip(keys, collectives, strict=True):
            issued[key][positions[rank].places[collective.group_id._replace(pair=())]] = collective
            order.add(key)
            last[rank] = key
        # Two ranks may well send before they receive, so a pair says nothing of order.
        for earlier, later in itertools.pairwise(keys):
            if not (earlier[0].pair and later[0].pair):
                order.add(later, earlier)
    debtors = {key: [p for p in group_ids[key[0]] if p not in by_place] for key, by_place in issued.items()}
    for key, places in debtors.items():
        for rank in (group_ids[key[0]][place] for place in places):
            # The debtor may be blocked in what it has issued, so that must come first.
            if rank in last and not (key[0].pair and last[rank][0].pair):
                order.add(key, last[rank])
    try:
        ordered = list(order.static_order())
    except graphlib.CycleError:  # asynchronous collectives, issued in different orders
        ordered = sorted(issued, key=lambda key: key[1])
    owed: dict[int, list[Collective]] = {rank: [] for rank in positions}
    for key in ordered:
        for place in debtors[key]:
            owed[group_ids[key[0]][place]].append(_dummy(issued[key], place, len(group_ids[key[0]])))
    return owed


def _dummy(issued: Mapping[int, Collective], place: int, size: int) -> Collective:
    """The counterpart, for the member at `place`, of what its peers have issued."""
    model = next(iter(issued.values()))
    operator, tensors, options = model.operator, model.tensors, model.options
    is_root, peers = options.get("root_rank") == place, list(map(issued.get, range(size)))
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
