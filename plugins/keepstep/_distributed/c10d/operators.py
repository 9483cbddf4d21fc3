"""The collectives that c10d has, and how to issue each with zeros."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from keepstep._distributed.log.progress import Collective, Spec


class _Operator(NamedTuple):
    label: str
    options: str | None


OPERATORS = {
    "allreduce_": _Operator("all_reduce", "AllreduceOptions"),
    "allreduce_coalesced_": _Operator("all_reduce", "AllreduceCoalescedOptions"),
    "broadcast_": _Operator("broadcast", "BroadcastOptions"),
    "reduce_": _Operator("reduce", "ReduceOptions"),
    "allgather_": _Operator("all_gather", "AllgatherOptions"),
    "_allgather_base_": _Operator("all_gather", "AllgatherOptions"),
    "allgather_coalesced_": _Operator("all_gather", "AllgatherOptions"),
    "allgather_into_tensor_coalesced_": _Operator("all_gather", "AllgatherOptions"),
    "reduce_scatter_": _Operator("reduce_scatter", "ReduceScatterOptions"),
    "_reduce_scatter_base_": _Operator("reduce_scatter", "ReduceScatterOptions"),
    "reduce_scatter_tensor_coalesced_": _Operator("reduce_scatter", "ReduceScatterOptions"),
    "alltoall_": _Operator("all_to_all", "AllToAllOptions"),
    "alltoall_base_": _Operator("all_to_all", "AllToAllOptions"),
    "gather_": _Operator("gather", "GatherOptions"),
    "scatter_": _Operator("scatter", "ScatterOptions"),
    "barrier": _Operator("barrier", "BarrierOptions"),
    "send": _Operator("send", None),
    "recv_": _Operator("recv", None),
}
# All members pass the same number of elements, of one dtype, in the first argument of these.
_SAME_SIZE = {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "allgather_", "_allgather_base_"}
_SAME_SIZE |= {
    "allgather_into_tensor_coalesced_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
}


def argument_names(operator: str) -> list[str]:
    return [argument.name for argument in getattr(torch.ops.c10d, operator).default._schema.arguments]


def _leaves(spec: Any) -> list[Spec]:
    return [leaf for item in spec for leaf in _leaves(item)] if isinstance(spec, list) else [spec]


def needs_equal_sizes(collective: Collective) -> bool:
    specs = _leaves(collective.tensors[0])
    return collective.operator in _SAME_SIZE and bool(specs) and not specs[0].sparse_dims


def signature(collective: Collective) -> str:
    """What must be equal on all members, or else NCCL hangs or gives garbage."""
    text, specs = OPERATORS[collective.operator].label, _leaves(collective.tensors[0])
    if needs_equal_sizes(collective):
        elements = sum(math.prod(spec.shape) for spec in specs)
        text += f" of {elements} {str(specs[0].dtype).removeprefix('torch.')}"
    return text + (f", root {collective.options['root_rank']}" if "root_rank" in collective.options else "")


def _reduction(number: int) -> Any:
    kinds: Any = dist.ReduceOp.RedOpType
    if kinds(number) == kinds.PREMUL_SUM:  # each rank has a factor of its own
        return torch._C._distributed_c10d._make_nccl_premul_sum(1.0)
    return dist.ReduceOp(kinds(number))


def _zeros(spec: Any, device: torch.device) -> Any:
    if isinstance(spec, list):
        return [_zeros(item, device) for item in spec]
    zeros = torch.zeros(spec.shape, dtype=spec.dtype, device="cpu" if spec.on_cpu else device)
    return zeros.to_sparse(spec.sparse_dims) if spec.sparse_dims else zeros


def issue_dummy(dummy: Collective, group: Any, device: torch.device) -> Any:
    operator = OPERATORS[dummy.operator]
    name = dummy.operator.removesuffix("_")
    arguments, method = _zeros(dummy.tensors, device), getattr(group, name)
    if operator.options is None:
        sender, receiver, tag = dummy.group_id.pair
        return method(*arguments, receiver if dummy.operator == "send" else sender, tag)
    options = getattr(torch._C._distributed_c10d, operator.options)()
    if "reduce_op" in dummy.options:  # NCCL picks its algorithm by the operation
        options.reduceOp = _reduction(dummy.options["reduce_op"])
    if "root_rank" in dummy.options:
        options.rootRank = dummy.options["root_rank"]
    if dummy.operator == "barrier":
        options.device = arguments.pop().device
        options.device_ids = [] if options.device.type == "cpu" else [options.device.index]
    elif name == "alltoall_base":
        arguments += [dummy.options.get(f"{side}_split_sizes", []) for side in ("output", "input")]
    return method(*arguments, options)
