"""Observes every collective of the process.

Kernels on the dispatcher's `c10d` operators also see what C++ issues, such as DDP's reducer.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from keepstep._distributed.c10d.groups import by_name
from keepstep._distributed.c10d.operators import DISPATCHED, OPERATORS, VOTE, argument_names, issue_dummy
from keepstep._distributed.drain import Collective, GroupId, Spec
from keepstep._errors import UnsupportedError
from keepstep._patching import never_compiled, require

# More than a host can run ahead of its device, which is the most that one rank can be ahead of another.
_HISTORY = 2048

# A group's name, or for send and recv (name, sender, receiver, tag).
_LocalId = Any
_Record = tuple[str, _LocalId, int, tuple[Any, ...]]


def _describe(value: Any) -> Any:
    """Keeps no tensor alive."""
    if type(value) is list:
        return [_describe(item) for item in value]
    return value.shape, value.dtype, value.is_cpu, value.sparse_dim() if value.is_sparse else 0


def _describe_flat(output: Tensor, source: Tensor) -> tuple[Any, Any]:
    """The same, at half the cost, for the dense pairs on one device that sharded engines issue."""
    on_cpu = output.is_cpu
    return (output.shape, output.dtype, on_cpu, 0), (source.shape, source.dtype, on_cpu, 0)


def _try_staging(output: Any) -> None:
    """gloo allocates a copy of a gather's output after it has numbered the gather. Better to fail before."""
    first, count = (output[0][0], len(output[0])) if type(output) is list else (output, 1)
    if first.is_cpu and (size := first.nbytes * count) >= 2**20:
        torch.UntypedStorage(size, device="cpu")


def _portable(described: Any) -> Any:
    if isinstance(described, list):
        return [_portable(item) for item in described]
    return Spec(tuple(described[0]), *described[1:])


class CollectiveLog:
    """Counts this rank's collectives on each group, and remembers the shapes of the recent ones."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.total = 0
        self.is_skewed = False  # a group has lost count, and no dummy can mend it
        # Runs before a collective is noted, and may issue others. Takes the operator and the group's name.
        self.before: Callable[[str, Any], None] | None = None
        # Runs under the lock, and raises to keep a collective from being issued. Takes group and number.
        self.gate: Callable[[Any, int], None] | None = None
        self._counts: dict[_LocalId, int] = {}
        self._records: deque[_Record] = deque(maxlen=_HISTORY)
        self._options: deque[tuple[_Record, tuple[Any, ...]]] = deque(maxlen=_HISTORY)
        self._unissued: list[_Record] = []
        self._owner = threading.get_ident()

    def install(self) -> None:
        self._library = torch.library.Library("c10d", "IMPL")
        try:
            require(dist.distributed_c10d, "_world _get_default_store")
            require(dist.ProcessGroup, "_device_types _get_backend")
            for name in DISPATCHED:
                self._library.impl(name, self._kernel(name), "BackendSelect", with_keyset=True)
        except (AttributeError, RuntimeError, UnsupportedError, ValueError) as error:
            self.uninstall()
            raise UnsupportedError(f"cannot observe the collectives of this torch: {error}") from error

    def uninstall(self) -> None:
        self._library._destroy()

    def _kernel(self, name: str) -> Callable[..., Any]:
        redispatch = getattr(torch.ops.c10d, name).default._handle.redispatch_boxed
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        at = argument_names(name).index("process_group")
        is_paired, unbox = OPERATORS[name].options is None, dist.ProcessGroup.unbox
        is_gather = name in ("allgather_", "_allgather_base_")
        is_flat, thread_id = name.endswith("base_"), threading.get_ident

        @never_compiled
        def kernel(keys: Any, *args: Any) -> Any:
            # Autograd's threads are part of the step. The user's own, as in an async save, are not.
            if thread_id() != self._owner and not threading.current_thread().name.startswith("Dummy"):
                return redispatch(keys & below, *args)
            group = unbox(args[at])
            group_id: Any = group.group_name
            if is_paired:
                ends = (group.rank(), args[at + 1]) if name == "send" else (args[at + 1], group.rank())
                group_id = (group_id, *ends, args[at + 2])
            if self.before is not None:
                self.before(name, group_id)
            if is_gather:
                _try_staging(args[0])
            specs = _describe_flat(args[0], args[1]) if is_flat else tuple(map(_describe, args[:at]))
            record = self._note(name, group_id, specs, args[at + 1 :])
            try:
                return redispatch(keys & below, *args)
            except BaseException as error:
                self.is_skewed |= is_gather and "DefaultCPUAllocator" in str(error)
                self._take_back(record)
                raise

        return kernel

    def voting(self, group: Any, output: Tensor, source: Tensor) -> Callable[[], None]:
        """A collective that sends each rank of a gloo group its row of `source`.

        Of gloo's collectives all-to-all costs the least, and takes one hop however many ranks there are.
        """
        issue, group_id = group._get_backend(torch.device("cpu")).alltoall_base, group.group_name
        specs, options = (_describe(output), _describe(source)), torch._C._distributed_c10d.AllToAllOptions()

        def vote() -> None:
            record = self._note(VOTE, group_id, specs, ())
            try:
                work = issue(output, source, [], [], options)
            except BaseException:
                self._take_back(record)
                raise
            work.wait()

        return vote

    def _note(self, name: str, group_id: _LocalId, specs: tuple[Any, ...], rest: tuple[Any, ...]) -> _Record:
        """Before the collective is issued, which may block and so must not hold the lock."""
        with self.lock:
            number = self._counts.get(group_id, 0) + 1
            if self.gate is not None:
                self.gate(group_id, number)
            self._counts[group_id] = number
            self._records.append(record := (name, group_id, number, specs))
            self._options.append((record, rest))
            self.total += 1
        return record

    def forget_options(self) -> None:
        """Call it once no peer can owe a dummy. Kept for long, these C++ objects fragment the heap."""
        with self.lock:
            self._options.clear()

    def _take_back(self, record: _Record) -> None:
        """The backend refused the collective, as when it cannot allocate its own buffers."""
        with self.lock:
            if self.gate is None:
                self._counts[record[1]] -= 1
                self._records.pop()
            else:  # peers may already have been told that it was issued
                self._unissued.append(record)

    def group_id(self, local: _LocalId) -> GroupId | None:
        """The id that means the same on every rank. None if the group is gone."""
        name, *pair = local if isinstance(local, tuple) else (local,)
        group = by_name().get(name)
        return None if group is None else GroupId(name, dist.get_global_rank(group, 0), tuple(pair))

    def counts(self) -> dict[GroupId, int]:
        with self.lock:
            counts = dict.fromkeys(by_name(), 0) | self._counts
        return {group_id: count for local, count in counts.items() if (group_id := self.group_id(local))}

    def places(self) -> dict[GroupId, int]:
        """This rank's number within each of its groups."""
        return {key: group.rank() for name, group in by_name().items() if (key := self.group_id(name))}

    def recent(self, after: dict[GroupId, int] | None = None) -> list[Collective]:
        """In the order of issue. With `after`, only those beyond the given counts."""
        with self.lock:
            return self._publish(list(self._records), after)

    def _publish(self, records: list[_Record], after: dict[GroupId, int] | None = None) -> list[Collective]:
        options = {id(record): rest for record, rest in list(self._options)}
        group_ids = {local: self.group_id(local) for local in {record[1] for record in records}}
        return [
            _published(record, options.get(id(record), ()), group_id)
            for record in records
            if (group_id := group_ids[record[1]])
            and (after is None or record[2] > after.get(group_id, sys.maxsize))
        ]

    def issue_dummies(self, dummies: list[Collective], device: torch.device) -> None:
        """Issues each collective with zeros, and waits until nothing is in flight. Collective."""
        groups, own, self._unissued = by_name(), self._unissued, []
        for record in own:
            self._counts[record[1]] -= 1
        own_dummies = self._publish(own)
        with torch.inference_mode(False):
            works = []
            for dummy in own_dummies + dummies:
                works.append(issue_dummy(dummy, groups[dummy.group_id.name], device))
                if not dummy.group_id.pair:  # a send and its receive may be owed in either order
                    works.pop().wait()
            for work in works:
                work.wait()
            # An engine's reset frees buffers that an unfinished collective could still write to.
            if device.type != "cpu":
                torch.accelerator.synchronize()
            for name in sorted(name for name in groups if self._counts.get(name)):
                if dist.get_backend(groups[name]) == "gloo":
                    dist.barrier(groups[name])


def _published(record: _Record, rest: tuple[Any, ...], group_id: GroupId) -> Collective:
    name, _, number, specs = record
    given = dict(zip(argument_names(name)[len(specs) + 1 :], rest, strict=False)) if rest else {}
    options = {key: given[key] for key in given if key == "root_rank" or key.endswith("split_sizes")}
    if hasattr(given.get("reduce_op"), "op"):  # torch 2.7 does not tell, so there dummies are sums
        options["reduce_op"] = given["reduce_op"].op()
    return Collective(group_id, number, name, _portable(list(specs)), options)
