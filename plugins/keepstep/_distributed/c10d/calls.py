"""Turns the arguments of a c10d operator into a `Call` of the log, in two stages.

A kernel runs `describe` for every collective, which gives a key at the least cost. Only for a key that is new
does it run `new_call`.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.operators import needs_equal_sizes, signature
from keepstep._distributed.log.collective_log import Call, CollectiveLog
from keepstep._distributed.log.collectives import Collective, GroupId, Membership, TensorSpec

# gloo gathers into a buffer of its own for these operators.
STAGED_GATHERS = ("allgather_", "_allgather_base_")
_LEAST_STAGED_BYTES = 2**20


def describe(value: Any) -> Hashable:
    """A key for a tensor, or for nested lists of tensors, that keeps none of them alive."""
    if type(value) is list:
        return (list, *map(describe, value))
    if value.is_sparse:
        return value.shape, value.dtype, value.is_cpu, value.sparse_dim()
    return value.shape, value.dtype, value.is_cpu, 0


def describe_flat(output: Tensor, source: Tensor) -> tuple[Hashable, ...]:
    """Equals `describe` of each, at half the cost, for the dense pairs that sharded engines issue."""
    on_cpu = output.is_cpu
    return (output.shape, output.dtype, on_cpu, 0), (source.shape, source.dtype, on_cpu, 0)


def _to_specs(described: Any) -> object:
    if described[0] is list:
        return [_to_specs(item) for item in described[1:]]
    shape, dtype, on_cpu, sparse_dims = described
    return TensorSpec(tuple(shape), dtype, on_cpu, sparse_dims)


def new_call(
    log: CollectiveLog,
    operator: str,
    group: dist.ProcessGroup,
    described: Sequence[Hashable],
    options: dict[str, Any],
) -> Call:
    """Works out what stays the same each time that a collective with these arguments is issued."""
    names = list(groups.by_name())
    if group.group_name in names:
        group_index = names.index(group.group_name)
        group_id = groups.id_of(group)
    else:
        # The group was made without `new_group`, so torch cannot tell who its members are.
        group_index = -1
        group_id = GroupId(group.group_name, -1)

    pair_ranks = []
    if "tag" in options:
        sender = options.pop("src", group.rank())
        receiver = options.pop("dst", group.rank())
        group_id = group_id._replace(pair=(sender, receiver, options.pop("tag")))
        if group_index >= 0:
            pair_ranks = [dist.get_global_rank(group, sender), dist.get_global_rank(group, receiver)]

    collective = Collective(group_id, 0, operator, [_to_specs(each) for each in described], options)
    membership = Membership(group.rank(), group.size())
    call = log.new_call(collective, signature(collective), group_index, membership, pair_ranks)
    call.is_sized_by_all = group.size() == log.world and needs_equal_sizes(collective)
    call.staged_bytes = _staged_bytes(collective)
    return call


def _staged_bytes(collective: Collective) -> int:
    """The size of gloo's own buffer for a gather, or 0 if that is too small to run out of memory for."""
    if collective.operator not in STAGED_GATHERS:
        return 0
    outputs: list[TensorSpec]
    if collective.operator == "allgather_":
        outputs = collective.tensors[0][0]
    else:
        outputs = [collective.tensors[0]]
    size = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in outputs if spec.on_cpu)
    if size < _LEAST_STAGED_BYTES:
        return 0
    return size
