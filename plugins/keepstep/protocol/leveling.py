"""Works out which blank collectives bring all ranks level after a step is abandoned. No communication."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Lane(NamedTuple):
    """A sequence of collectives that its members issue in the same order."""

    group: str
    first_rank: int
    pair: tuple[int, ...] = ()  # for send and recv: sender, receiver and tag


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    on_cpu: bool
    sparse_dims: int


class Collective(NamedTuple):
    lane: Lane
    number: int
    operator: str
    tensors: list[Any]  # a Spec, or nested lists of them, for each tensor argument
    options: dict[str, Any]


class Position(NamedTuple):
    """How far one rank has come."""

    counts: dict[Lane, int]
    places: dict[Lane, int]


def members(positions: Mapping[int, Position]) -> dict[Lane, dict[int, int]]:
    """For each lane, the global rank at each place of its group."""
    found: dict[Lane, dict[int, int]] = defaultdict(dict)
    for rank, position in positions.items():
        for lane, place in position.places.items():
            found[lane][place] = rank
    for lane in {lane for position in positions.values() for lane in position.counts if lane.pair}:
        group = found[lane._replace(pair=())]
        found[lane] = {place: group[place] for place in lane.pair[:2] if place in group}
    return dict(found)


def common_counts(positions: Mapping[int, Position]) -> dict[Lane, int]:
    """For each lane, how many collectives all of its members have issued."""
    return {
        lane: min(positions[rank].counts.get(lane, 0) for rank in ranks.values())
        for lane, ranks in members(positions).items()
    }


def plan(
    positions: Mapping[int, Position], ahead: Mapping[int, Sequence[Collective]]
) -> dict[int, list[Collective]]:
    """What each rank owes, in an order that cannot deadlock. `ahead` is what lies beyond `common_counts`."""
    lanes = members(positions)
    issued: dict[tuple[Lane, int], dict[int, Collective]] = defaultdict(dict)
    order: graphlib.TopologicalSorter[tuple[Lane, int]] = graphlib.TopologicalSorter()
    last = {}
    for rank, collectives in ahead.items():
        keys = [(collective.lane, collective.number) for collective in collectives]
        for key, collective in zip(keys, collectives, strict=True):
            issued[key][positions[rank].places[collective.lane._replace(pair=())]] = collective
            order.add(key)
            last[rank] = key
        # Two ranks may well send before they receive, so a pair says nothing of order.
        for earlier, later in itertools.pairwise(keys):
            if not (earlier[0].pair and later[0].pair):
                order.add(later, earlier)
    debtors = {key: [p for p in lanes[key[0]] if p not in by_place] for key, by_place in issued.items()}
    for key, places in debtors.items():
        for rank in (lanes[key[0]][place] for place in places):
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
            owed[lanes[key[0]][place]].append(_blank(issued[key], place, len(lanes[key[0]])))
    return owed


def _blank(issued: Mapping[int, Collective], place: int, size: int) -> Collective:
    """The counterpart, for the member at `place`, of what its peers have issued."""
    model = next(iter(issued.values()))
    operator, tensors, options = model.operator, model.tensors, model.options
    is_root = options.get("root_rank") == place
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
        tensors = [
            [issued[p].tensors[side][place] if p in issued else like for p in range(size)] for side in (1, 0)
        ]
    elif operator == "alltoall_base_":
        rows = [[_rows(issued.get(p), side, place, size) for p in range(size)] for side in (1, 0)]
        if not any(any(c.options.values()) for c in issued.values()):
            return model  # equal splits
        tensors = [
            spec._replace(shape=(sum(r), *spec.shape[1:])) for spec, r in zip(tensors, rows, strict=True)
        ]
        options = {"output_split_sizes": rows[0], "input_split_sizes": rows[1]}
    return model._replace(operator=operator, tensors=tensors, options=options)


def _rows(peer: Collective | None, side: int, place: int, size: int) -> int:
    """How many rows a peer receives from `place` (side 0) or sends to it (side 1)."""
    if peer is None:
        return 0
    splits = peer.options[("output_split_sizes", "input_split_sizes")[side]]
    return int(splits[place] if splits else peer.tensors[side].shape[0] // size)
