"""The collectives that c10d has, and how to issue each with zeros."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from keepstep._distributed.drain import Collective


class _Operator(NamedTuple):
    label: str
    method: str  # of ProcessGroup
    options: str | None


OPERATORS = {
    "allreduce_": _Operator("all_reduce", "allreduce", "AllreduceOptions"),
    "allreduce_coalesced_": _Operator("all_reduce", "allreduce_coalesced", "AllreduceCoalescedOptions"),
    "broadcast_": _Operator("broadcast", "broadcast", "BroadcastOptions"),
    "reduce_": _Operator("reduce", "reduce", "ReduceOptions"),
    "allgather_": _Operator("all_gather", "allgather", "AllgatherOptions"),
    "_allgather_base_": _Operator("all_gather", "_allgather_base", "AllgatherOptions"),
    "allgather_coalesced_": _Operator("all_gather", "allgather_coalesced", "AllgatherOptions"),
    "allgather_into_tensor_coalesced_": _Operator(
        "all_gather", "allgather_into_tensor_coalesced", "AllgatherOptions"
    ),
    "reduce_scatter_": _Operator("reduce_scatter", "reduce_scatter", "ReduceScatterOptions"),
    "_reduce_scatter_base_": _Operator("reduce_scatter", "_reduce_scatter_base", "ReduceScatterOptions"),
    "reduce_scatter_tensor_coalesced_": _Operator(
        "reduce_scatter", "reduce_scatter_tensor_coalesced", "ReduceScatterOptions"
    ),
    "alltoall_": _Operator("all_to_all", "alltoall", "AllToAllOptions"),
    "alltoall_base_": _Operator("all_to_all", "alltoall_base", "AllToAllOptions"),
    "gather_": _Operator("gather", "gather", "GatherOptions"),
    "scatter_": _Operator("scatter", "scatter", "ScatterOptions"),
    "barrier": _Operator("barrier", "barrier", "BarrierOptions"),
    "send": _Operator("send", "send", None),
    "recv_": _Operator("recv", "recv", None),
}
DISPATCHED = list(OPERATORS)
VOTE = "vote"  # the coordinator's own exchange, which goes past the dispatcher
OPERATORS[VOTE] = _Operator("vote", "alltoall_base", "AllToAllOptions")


def argument_names(operator: str) -> list[str]:
    return [argument.name for argument in getattr(torch.ops.c10d, operator).default._schema.arguments]


def _zeros(spec: Any, device: torch.device) -> Any:
    if isinstance(spec, list):
        return [_zeros(item, device) for item in spec]
    zeros = torch.zeros(spec.shape, dtype=spec.dtype, device="cpu" if spec.on_cpu else device)
    return zeros.to_sparse(spec.sparse_dims) if spec.sparse_dims else zeros


def issue_dummy(dummy: Collective, group: Any, device: torch.device) -> Any:
    operator = OPERATORS[dummy.operator]
    arguments, method = _zeros(dummy.tensors, device), getattr(group, operator.method)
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
    elif operator.method == "alltoall_base":
        arguments += [dummy.options.get(f"{side}_split_sizes", []) for side in ("output", "input")]
    return method(*arguments, options)
