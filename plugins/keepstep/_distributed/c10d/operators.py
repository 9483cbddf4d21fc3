"""The collectives that c10d has, and how to issue each with zeros."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from keepstep._distributed.drain import Collective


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
DISPATCHED = list(OPERATORS)
VOTE = "vote"  # the coordinator's own exchange, which goes past the dispatcher
OPERATORS[VOTE] = _Operator("vote", "AllToAllOptions")


def argument_names(operator: str) -> list[str]:
    return [argument.name for argument in getattr(torch.ops.c10d, operator).default._schema.arguments]


def _zeros(spec: Any, device: torch.device) -> Any:
    if isinstance(spec, list):
        return [_zeros(item, device) for item in spec]
    zeros = torch.zeros(spec.shape, dtype=spec.dtype, device="cpu" if spec.on_cpu else device)
    return zeros.to_sparse(spec.sparse_dims) if spec.sparse_dims else zeros


def issue_dummy(dummy: Collective, group: Any, device: torch.device) -> Any:
    operator = OPERATORS[dummy.operator]
    name = "alltoall_base" if dummy.operator == VOTE else dummy.operator.removesuffix("_")
    arguments, method = _zeros(dummy.tensors, device), getattr(group, name)
    if operator.options is None:
        sender, receiver, tag = dummy.group_id.pair
        return method(*arguments, receiver if dummy.operator == "send" else sender, tag)
    options = getattr(torch._C._distributed_c10d, operator.options)()
    if "reduce_op" in dummy.options:  # NCCL picks its algorithm by the operation
        kind: Any = dist.ReduceOp.RedOpType
        wanted = kind(dummy.options["reduce_op"])
        options.reduceOp = dist.ReduceOp(kind.SUM if wanted == kind.PREMUL_SUM else wanted)
    if "root_rank" in dummy.options:
        options.rootRank = dummy.options["root_rank"]
    if dummy.operator == "barrier":
        options.device = arguments.pop().device
        options.device_ids = [] if options.device.type == "cpu" else [options.device.index]
    elif name == "alltoall_base":
        arguments += [dummy.options.get(f"{side}_split_sizes", []) for side in ("output", "input")]
    return method(*arguments, options)
