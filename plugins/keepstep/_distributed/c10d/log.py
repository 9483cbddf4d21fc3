"""Observes every collective of the process.

Kernels on the dispatcher's `c10d` operators also see what C++ issues, such as DDP's reducer.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.operators import OPERATORS, argument_names, needs_equal_sizes, signature
from keepstep._distributed.log.ledger import Call, Ledger
from keepstep._distributed.log.progress import Collective, GroupId, Spec
from keepstep._errors import UnsupportedError
from keepstep._frames import Line, issuing_line
from keepstep._patching import never_compiled, require
from keepstep._tensors import is_capturing

_MOST_CALLS = 4096
_STAGED_BYTES = 2**20
_UNSEEN = "collectives were captured in a CUDA graph, and keepstep cannot see its replays."
_BATCHED = "it uses batch_isend_irecv, which NCCL matches only with another whole batch."


def _describe(value: Any) -> Any:
    """Hashable, and keeps no tensor alive."""
    if type(value) is list:
        return (list, *map(_describe, value))
    return value.shape, value.dtype, value.is_cpu, value.sparse_dim() if value.is_sparse else 0


def _describe_flat(output: Tensor, source: Tensor) -> tuple[Any, Any]:
    """The same, at half the cost, for the dense pairs on one device that sharded engines issue."""
    on_cpu = output.is_cpu
    return (output.shape, output.dtype, on_cpu, 0), (source.shape, source.dtype, on_cpu, 0)


def _portable(described: Any) -> Any:
    if described[0] is list:
        return list(map(_portable, described[1:]))
    return Spec(tuple(described[0]), *described[1:])


def _reduction_in_caller(_: object) -> int:
    """Torch 2.7 does not show a kernel the reduction. DDP's reducer, which calls from C++, takes sums."""
    frame = sys._getframe(1)
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    is_c10d = frame.f_globals is vars(dist.distributed_c10d) or frame.f_code.co_name == "issue_dummy"
    found = (each for each in frame.f_locals.values() if type(each).__name__.endswith("Options"))
    return next((int(each.reduceOp.op) for each in found if hasattr(each, "reduceOp")), 0) if is_c10d else 0


def _option_reader(name: str) -> Callable[[Any], Any]:
    if name != "reduce_op":
        return tuple if name.endswith("split_sizes") else int
    kind = torch._C._get_custom_class_python_wrapper("c10d", "ReduceOp")
    return (lambda reduction: reduction.op()) if hasattr(kind(), "op") else _reduction_in_caller


def is_issuing(frame: FrameType | None) -> bool:
    """Whether a thread with this innermost frame is inside a collective, or is making a group."""
    while frame is not None:
        if frame.f_globals is globals() or frame.f_globals is vars(dist.distributed_c10d):
            return True
        frame = frame.f_back
    return False


class CollectiveLog(Ledger):
    """Notes each collective in the ledger before it is issued."""

    def __init__(self, rank: int, world: int) -> None:
        super().__init__(rank, world)
        self.is_skewed = False  # a group has lost count, and no dummy can mend it
        self.obstacle = ""  # why a step cannot be drained, if it cannot
        # Runs before a collective is noted, and may issue others. Is told the user's line that has led to it.
        self.before: Callable[[Call, Line | None], None] | None = None
        self._calls: dict[Any, Call] = {}
        self._owner = threading.get_ident()

    def install(self) -> None:
        self._library = torch.library.Library("c10d", "IMPL")
        try:
            require(dist.distributed_c10d, "_world _get_default_store")
            require(dist.distributed_c10d._world, "pg_map pg_coalesce_state")
            require(dist.ProcessGroup, "_device_types _get_backend")
            require(dist.ProcessGroupGloo, "_Options")
            require(torch._C._autograd, "_enable_record_function")
            for name in OPERATORS:
                self._library.impl(name, self._kernel(name), "BackendSelect", with_keyset=True)
        except (AttributeError, RuntimeError, UnsupportedError, ValueError) as error:
            self.uninstall()
            raise UnsupportedError(f"cannot observe the collectives of this torch: {error}") from error

    def uninstall(self) -> None:
        self._library._destroy()
        # torch keeps its latest kernels, and through them this log. It must not lead on to the job.
        self.before = None
        self.gate = None

    def groups(self) -> dict[GroupId, tuple[int, int]]:
        found = groups.by_name().values()
        return {_group_id(group): (group.rank(), group.size()) for group in found}

    def _kernel(self, name: str) -> Callable[..., Any]:
        redispatch = getattr(torch.ops.c10d, name).default._handle.redispatch_boxed
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        names, unbox, thread_id = argument_names(name), dist.ProcessGroup.unbox, threading.get_ident
        at, is_flat, is_paired = (
            names.index("process_group"),
            name.endswith("base_"),
            name in ("send", "recv_"),
        )
        wanted = ("reduce_op", "root_rank", "output_split_sizes", "input_split_sizes", "dst", "src", "tag")
        readers = [(place, each, _option_reader(each)) for place, each in enumerate(names) if each in wanted]
        is_gather, calls = name in ("allgather_", "_allgather_base_"), self._calls

        @never_compiled
        def kernel(keys: Any, *args: Any) -> Any:
            # Autograd's threads are part of the step. The user's own, as in an async save, are not.
            if thread_id() != self._owner and not threading.current_thread().name.startswith("Dummy"):
                return redispatch(keys & below, *args)
            if is_paired and groups.is_batching():
                self.obstacle = self.obstacle or _BATCHED
            if is_capturing():
                self.obstacle, self.sees_all = _UNSEEN, False
            group = unbox(args[at])
            specs = _describe_flat(args[0], args[1]) if is_flat else tuple(map(_describe, args[:at]))
            options = tuple([(each, read(args[place])) for place, each, read in readers]) if readers else ()
            call = calls.get(key := (name, group.group_name, specs, options)) or self._learn(key, group)
            line = issuing_line()
            if self.before is not None:
                self.before(call, line)
            if call.staged_bytes:  # gloo allocates a copy of the output after it has numbered the gather
                torch.UntypedStorage(call.staged_bytes, device="cpu")
            number = self.note(call, line)
            try:
                result = redispatch(keys & below, *args)
            except BaseException as error:
                self.is_skewed |= is_gather and "DefaultCPUAllocator" in str(error)
                self.take_back()
                raise
            if call.entry:
                self.journal.write(call.entry, number)
            return result

        return kernel

    def _learn(self, key: Any, group: Any) -> Call:
        """What is the same each time that a collective of these shapes is issued."""
        name, _, specs, given = key
        options, tensors, known = dict(given), list(map(_portable, specs)), groups.by_name()
        is_known = group.group_name in known
        group_id = _group_id(group) if is_known else GroupId(group.group_name, -1)
        ends: list[int] = []
        if "tag" in options:
            places = options.pop("src", group.rank()), options.pop("dst", group.rank())
            group_id = group_id._replace(pair=(*places, options.pop("tag")))
            ends = [dist.get_global_rank(group, place) for place in places if is_known]
        collective = Collective(group_id, 0, name, tensors, options)
        index = list(known).index(group.group_name) if is_known else -1
        call = self.call(collective, signature(collective), index, (group.rank(), group.size()), ends)
        call.is_sized_by_all = group.size() == self.world and needs_equal_sizes(collective)
        if name in ("allgather_", "_allgather_base_"):
            outputs: list[Spec] = tensors[0][0] if name == "allgather_" else tensors[:1]
            size = sum(
                torch.Size(each.shape).numel() * each.dtype.itemsize for each in outputs if each.on_cpu
            )
            call.staged_bytes = size if size >= _STAGED_BYTES else 0
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        self._calls[key] = call
        return call


def _group_id(group: Any) -> GroupId:
    return GroupId(group.group_name, dist.get_global_rank(group, 0))


def require_c10d() -> None:
    """Raises UnsupportedError unless the collectives of this torch can be intercepted."""
    log = CollectiveLog(0, 1)
    log.install()
    log.uninstall()
