"""The collectives that c10d has, what their members must agree on, and how to issue each with zeros."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from keepstep._distributed.c10d.groups import Work
from keepstep._distributed.log.collectives import Collective, TensorSpec

_Specs = TensorSpec | list["_Specs"]


class _Operator(NamedTuple):
    label: str  # Reports use this name, which is that of the function in `torch.distributed`.
    options_class: str | None
    # All members must then pass the same number of elements, of one dtype, in the first argument.
    has_equal_sizes: bool = False


OPERATORS = {
    "allreduce_": _Operator("all_reduce", "AllreduceOptions", has_equal_sizes=True),
    "allreduce_coalesced_": _Operator("all_reduce", "AllreduceCoalescedOptions", has_equal_sizes=True),
    "broadcast_": _Operator("broadcast", "BroadcastOptions", has_equal_sizes=True),
    "reduce_": _Operator("reduce", "ReduceOptions", has_equal_sizes=True),
    "allgather_": _Operator("all_gather", "AllgatherOptions", has_equal_sizes=True),
    "_allgather_base_": _Operator("all_gather", "AllgatherOptions", has_equal_sizes=True),
    "allgather_coalesced_": _Operator("all_gather", "AllgatherOptions"),
    "allgather_into_tensor_coalesced_": _Operator("all_gather", "AllgatherOptions", has_equal_sizes=True),
    "reduce_scatter_": _Operator("reduce_scatter", "ReduceScatterOptions"),
    "_reduce_scatter_base_": _Operator("reduce_scatter", "ReduceScatterOptions", has_equal_sizes=True),
    "reduce_scatter_tensor_coalesced_": _Operator(
        "reduce_scatter", "ReduceScatterOptions", has_equal_sizes=True
    ),
    "alltoall_": _Operator("all_to_all", "AllToAllOptions"),
    "alltoall_base_": _Operator("all_to_all", "AllToAllOptions"),
    "gather_": _Operator("gather", "GatherOptions"),
    "scatter_": _Operator("scatter", "ScatterOptions"),
    "barrier": _Operator("barrier", "BarrierOptions"),
    "send": _Operator("send", None),
    "recv_": _Operator("recv", None),
}


def argument_names(operator: str) -> list[str]:
    schema = getattr(torch.ops.c10d, operator).default._schema
    return [argument.name for argument in schema.arguments]


def _flatten(specs: _Specs) -> list[TensorSpec]:
    if isinstance(specs, TensorSpec):
        return [specs]
    return [spec for item in specs for spec in _flatten(item)]


def needs_equal_sizes(collective: Collective) -> bool:
    specs = _flatten(collective.tensors[0])
    if not specs or specs[0].sparse_dims:
        return False
    return OPERATORS[collective.operator].has_equal_sizes


def signature(collective: Collective) -> str:
    """Describes what must be equal on all members, or else NCCL hangs or gives garbage."""
    text = OPERATORS[collective.operator].label
    if needs_equal_sizes(collective):
        specs = _flatten(collective.tensors[0])
        elements = sum(math.prod(spec.shape) for spec in specs)
        dtype = str(specs[0].dtype).removeprefix("torch.")
        text += f" of {elements} {dtype}"
    if "root_rank" in collective.options:
        text += f", root {collective.options['root_rank']}"
    return text


def _reduction(number: int) -> dist.ReduceOp:
    kind = dist.ReduceOp.RedOpType(number)
    if kind.name == "PREMUL_SUM":
        # Each rank has a factor of its own, and any will do for zeros.
        return torch._C._distributed_c10d._make_nccl_premul_sum(1.0)
    return dist.ReduceOp(kind)


def _zeros(specs: _Specs, device: torch.device) -> torch.Tensor | Sequence[object]:
    if isinstance(specs, list):
        return [_zeros(item, device) for item in specs]
    if specs.on_cpu:
        device = torch.device("cpu")
    zeros = torch.zeros(specs.shape, dtype=specs.dtype, device=device)
    if specs.sparse_dims:
        return zeros.to_sparse(specs.sparse_dims)
    return zeros


def issue_dummy(dummy: Collective, group: dist.ProcessGroup, device: torch.device) -> Work:
    """Starts a collective on tensors of zeros, and does not wait for it.

    Under torch 2.7 the interceptor reads the reduction from the options among this function's locals, so this
    function must call the group's method itself.
    """
    method: Callable[..., Work] = getattr(group, dummy.operator.removesuffix("_"))
    arguments = [_zeros(specs, device) for specs in dummy.tensors]
    options_class = OPERATORS[dummy.operator].options_class
    if options_class is None:
        sender, receiver, tag = dummy.group_id.pair
        if dummy.operator == "send":
            return method(*arguments, receiver, tag)
        return method(*arguments, sender, tag)

    options = getattr(torch._C._distributed_c10d, options_class)()
    if "reduce_op" in dummy.options:
        # The result does not matter, but NCCL picks its algorithm by the reduction.
        options.reduceOp = _reduction(dummy.options["reduce_op"])
    if "root_rank" in dummy.options:
        options.rootRank = dummy.options["root_rank"]
    if dummy.operator == "barrier":
        # The operator's tensor only names a device, which the group's method takes as an option.
        marker = arguments.pop()
        assert isinstance(marker, torch.Tensor)
        options.device = marker.device
        if marker.device.type != "cpu":
            options.device_ids = [marker.device.index]
    elif dummy.operator == "alltoall_base_":
        arguments.append(dummy.options.get("output_split_sizes", []))
        arguments.append(dummy.options.get("input_split_sizes", []))
    return method(*arguments, options)
