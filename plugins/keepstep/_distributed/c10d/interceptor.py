"""Intercepts every collective of the process, to pass it through the gate and write it to the log.

It registers kernels on the dispatcher's `c10d` operators. Unlike wrappers around `torch.distributed`, those
also see what C++ issues, such as DDP's reducer.
"""

import sys
import threading
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.calls import STAGED_GATHERS, describe, describe_flat, new_call
from keepstep._distributed.c10d.operators import OPERATORS, argument_names, issue_dummy
from keepstep._distributed.log.collective_log import Call, CollectiveLog
from keepstep._distributed.recovery.gate import Gate
from keepstep._errors import UnsupportedError
from keepstep._frames import Line, issuing_line, outwards
from keepstep._patching import never_compiled, require
from keepstep._tensors import is_capturing

_MOST_CACHED_CALLS = 4096
# Each of these two completes the message "Cannot redo the step: ...".
_CAPTURED = "collectives were captured in a CUDA graph, and keepstep cannot see its replays."
_BATCHED = "it uses batch_isend_irecv, which NCCL matches only with another whole batch."


class Interceptor:
    """The kernels on c10d's operators. Only one interceptor can be installed in a process at a time."""

    def __init__(self, log: CollectiveLog) -> None:
        self.log = log
        self.gate = Gate()
        # This runs first for each collective, with the user's line that has called for it. It may raise, vote
        # or issue other collectives.
        self.before: Callable[[Call, Line | None], None] | None = None
        self._calls: dict[Hashable, Call] = {}
        self._main_thread = threading.get_ident()
        self._library: torch.library.Library | None = None

    def install(self) -> None:
        try:
            _require_private_names()
            self._library = torch.library.Library("c10d", "IMPL")
            for operator in OPERATORS:
                self._library.impl(operator, self._kernel(operator), "BackendSelect", with_keyset=True)
        except (AttributeError, RuntimeError, UnsupportedError, ValueError) as error:
            self.uninstall()
            raise UnsupportedError(f"cannot observe the collectives of this torch: {error}") from error

    def uninstall(self) -> None:
        if self._library is not None:
            self._library._destroy()
            self._library = None
        # Torch keeps its latest kernels, and through them this object, which must not keep the job alive.
        self.before = None

    def _kernel(self, operator: str) -> Callable[..., object]:
        """Builds one operator's kernel. It runs for every collective, so all else is looked up beforehand."""
        redispatch = getattr(torch.ops.c10d, operator).default._handle.redispatch_boxed
        keys_below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        unbox = dist.ProcessGroup.unbox
        thread_id = threading.get_ident
        group_at = argument_names(operator).index("process_group")  # All arguments before it are tensors.
        readers = _option_readers(operator)
        is_flat = operator.endswith("base_")
        is_point_to_point = operator in ("send", "recv_")
        log = self.log
        gate = self.gate
        calls = self._calls

        @never_compiled
        def kernel(keys: torch.DispatchKeySet, *args: Any) -> object:
            # Autograd's threads, which Python names "Dummy", are part of the step. The user's own threads, as
            # in an asynchronous save, are not.
            if thread_id() != self._main_thread and not threading.current_thread().name.startswith("Dummy"):
                return redispatch(keys & keys_below, *args)
            if is_point_to_point and groups.is_batching() and not log.drain_obstacle:
                log.drain_obstacle = _BATCHED
            if is_capturing():
                log.drain_obstacle = _CAPTURED
                log.sees_all = False

            group = unbox(args[group_at])
            tensors = describe_flat(args[0], args[1]) if is_flat else tuple(map(describe, args[:group_at]))
            options: tuple[tuple[str, Hashable], ...] = ()
            for at, name, read in readers:
                options += ((name, read(args[at])),)
            key = (operator, group.group_name, tensors, options)
            call = calls.get(key)
            if call is None:
                call = self._cache(key, new_call(log, operator, group, tensors, dict(options)))

            line = issuing_line()
            if self.before is not None:
                self.before(call, line)
            if call.staged_bytes:
                # gloo allocates its buffer after it has numbered the gather, and loses count if that fails.
                # Allocating as much here first fails while that does no harm.
                torch.UntypedStorage(call.staged_bytes, device="cpu")

            # One lock covers both, so a count that is reported after the gate has closed is final.
            with log.lock:
                if not gate.is_open:
                    gate.admit(call.collective.group_id, call.counter.count + 1)
                number = log.record(call, line)
            try:
                result = redispatch(keys & keys_below, *args)
            except BaseException as error:
                self._note_failure(operator, error)
                raise
            if call.journal_entry is not None:
                log.journal.write(call.journal_entry, number)
            return result

        return kernel

    def _cache(self, key: Hashable, call: Call) -> Call:
        if len(self._calls) >= _MOST_CACHED_CALLS:
            self._calls.clear()
        self._calls[key] = call
        return call

    def _note_failure(self, operator: str, error: BaseException) -> None:
        """Corrects the log after the backend has refused a collective, as when it cannot allocate."""
        if operator in STAGED_GATHERS and "DefaultCPUAllocator" in str(error):
            self.log.has_lost_count = True
        with self.log.lock:
            if self.gate.is_open:
                self.log.take_back()
            else:
                # Whoever closed the gate has read the counts, so peers may expect this collective.
                self.log.mark_unissued()


def require_c10d() -> None:
    """Raises UnsupportedError unless the collectives of this torch can be intercepted."""
    interceptor = Interceptor(CollectiveLog(0, 1, groups.memberships))
    interceptor.install()
    interceptor.uninstall()


def _require_private_names() -> None:
    """Checks for the private names that this package uses, so that none is found missing in a recovery."""
    require(torch._C, "_autograd _current_graph_task_id _distributed_c10d")
    require(torch._C, "_dispatch_keyset_full_after _get_custom_class_python_wrapper")
    require(torch._C._autograd, "_enable_record_function")
    require(torch._C._distributed_c10d, "_make_nccl_premul_sum")
    require(torch.library.Library, "_destroy")
    require(torch.ops.c10d.barrier.default, "_handle _schema")
    require(dist.distributed_c10d, "_world _get_default_store")
    require(dist.distributed_c10d._world, "pg_map pg_coalesce_state")
    require(dist.ProcessGroup, "_device_types _get_backend")
    gloo: Any = dist.ProcessGroupGloo
    require(gloo, "_Options")
    require(gloo._Options, "_devices _threads _timeout")


def is_issuing(innermost: FrameType) -> bool:
    """Whether the thread with this frame is inside a collective, or is making a process group."""
    c10d = vars(dist.distributed_c10d)
    return any(frame.f_globals is globals() or frame.f_globals is c10d for frame in outwards(innermost))


def _option_readers(operator: str) -> list[tuple[int, str, Callable[..., Hashable]]]:
    """The position and the name of each option that a dummy must copy, with a function that reads it."""
    readers: list[tuple[int, str, Callable[..., Hashable]]] = []
    for at, name in enumerate(argument_names(operator)):
        if name in ("root_rank", "dst", "src", "tag"):
            readers.append((at, name, int))
        elif name in ("output_split_sizes", "input_split_sizes"):
            readers.append((at, name, tuple))
        elif name == "reduce_op":
            readers.append((at, name, _reduction_reader()))
    return readers


def _reduction_reader() -> Callable[..., Hashable]:
    reduce_op = torch._C._get_custom_class_python_wrapper("c10d", "ReduceOp")
    if hasattr(reduce_op(), "op"):
        return lambda reduction: reduction.op()
    return _reduction_in_caller


def _reduction_in_caller(_: object) -> int:
    """Torch 2.7 does not show a kernel the reduction, so this finds it in the frame of the kernel's caller.

    Any other caller is taken to sum, as DDP's reducer does from C++.
    """
    frame = sys._getframe(1)
    while frame.f_globals is globals() and frame.f_back is not None:
        frame = frame.f_back
    if frame.f_globals is vars(dist.distributed_c10d) or frame.f_code is issue_dummy.__code__:
        for value in frame.f_locals.values():
            if type(value).__name__.endswith("Options") and hasattr(value, "reduceOp"):
                return int(value.reduceOp.op)
    return 0
