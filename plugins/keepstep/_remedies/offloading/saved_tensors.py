"""Hooks for the tensors that autograd saves, which keep them on the host until backward needs them."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from keepstep._containers.batches import tensors
from keepstep._remedies import host_memory
from keepstep._tensors import is_plain, version

_SMALLEST_PIECE_BYTES = 2**20
# The host is asked again after so many bytes, since its other ranks take from the same memory meanwhile.
_LOOK_EVERY = 2**26


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def _span_of(tensor: Tensor) -> range:
    """Returns the elements of its storage between its first and its last."""
    start = int(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return range(start, start + 1 + sum((size - 1) * stride for size, stride in steps))


class _Copy:
    """A span of one storage, on the host. All saved views of it share it, also when it is brought back."""

    def __init__(self, tensor: Tensor, span: range) -> None:
        self.span = span
        self.version = version(tensor)
        self.dtype = tensor.dtype
        self._device = tensor.device
        self._on_device: weakref.ref[torch.UntypedStorage] | None = None
        # Torch rounds each pinned block up to a power of two, so the pieces have such a size already.
        piece_bytes = max(_SMALLEST_PIECE_BYTES, 2 ** (len(span) * tensor.element_size()).bit_length() // 16)
        self._piece_length = piece_bytes // tensor.element_size()
        self._pieces = []
        for piece in tensor.detach().as_strided((len(span),), (1,), span.start).split(self._piece_length):
            on_host = torch.empty(len(piece), dtype=piece.dtype, device="cpu", pin_memory=piece.is_cuda)
            self._pieces.append(on_host.copy_(piece, non_blocking=piece.is_cuda))

    def values(self) -> Tensor:
        """Brings the span back to the device, unless another view has it there still."""
        storage = None
        if self._on_device:
            storage = self._on_device()
        if storage is not None:
            return torch.empty(0, dtype=self.dtype, device=self._device).set_(storage)
        values = torch.empty(len(self.span), dtype=self.dtype, device=self._device)
        for target, piece in zip(values.split(self._piece_length), self._pieces, strict=True):
            target.copy_(piece, non_blocking=True)
        self._on_device = weakref.ref(values.untyped_storage())
        return values


class _Cast(NamedTuple):
    """A weight in another precision, as autocast makes it. It is made again, and needs no copy."""

    weight: Tensor
    version: int
    dtype: torch.dtype

    def values(self) -> Tensor:
        if version(self.weight) != self.version:
            raise RuntimeError("A weight that backward needs has been modified by an inplace operation.")
        return self.weight.detach().to(self.dtype)


class _Saved(NamedTuple):
    """A saved tensor's strides come back too, because kernels and compiled graphs rely on them."""

    source: _Copy | _Cast
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def _written_by(operator: object, args: Sequence[object], kwargs: dict[str, object]) -> list[object]:
    """Returns the arguments that an operator writes to."""
    if not (isinstance(operator, torch._ops.OpOverload) and operator._schema.is_mutable):
        return []
    declared = operator._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]


class _Storages(TorchDispatchMode):
    """Nothing else tells where the cast of a frozen weight comes from, or of a write through any alias."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Both are keyed by storages. A write to a storage drops its copies, which are then out of date.
        self.casts = WeakIdKeyDictionary()
        self.copies = WeakIdKeyDictionary()

    def __torch_dispatch__(
        self,
        operator: torch._ops.OpOverload,
        types: object,
        args: Any = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
        result = operator(*args, **kwargs)
        for _, each in tensors(_written_by(operator, args, kwargs)):
            if is_plain(each):
                self.copies.pop(each.untyped_storage(), None)
        if operator is torch.ops.aten._to_copy.default and _is_weight(args[0]):
            weight = args[0]
            is_cast = result.device == weight.device and result.dtype != weight.dtype
            if is_cast and is_plain(result) and result.is_contiguous() and weight.is_contiguous():
                self.casts[result.untyped_storage()] = _Cast(weight, version(weight), result.dtype)
        return result


class HostRoom:
    """Counts the bytes of the copies on the host, and asks the host before they grow."""

    def __init__(self) -> None:
        # Torch keeps pinned memory for its next use, so the host is asked only for what goes past this.
        self.granted = 0.0
        self.is_full = False
        self._held = 0

    def has_room_for(self, size: int) -> bool:
        lacking = self._held + size - self.granted
        if lacking <= 0:
            return True
        spare = host_memory.spare_bytes()
        if spare < lacking:
            self.is_full = True
            return False
        self.granted += min(spare, max(lacking, _LOOK_EVERY))
        return True

    def count(self, copy: _Copy, size: int) -> None:
        """Counts the copy's bytes for as long as it lives."""
        self._held += size
        weakref.finalize(copy, self._free, size)

    def _free(self, size: int) -> None:
        self._held -= size


class SavedTensorHooks:
    """They serve the passes of one batch."""

    def __init__(self, room: HostRoom, sees_writes: bool, repeats_casts: bool) -> None:
        """If it `sees_writes`, it uses a dispatch mode, which would undo compiling.

        If it `repeats_casts`, the cast of a weight is made again in backward, and gets no copy.
        """
        self._room = room
        self._sees_writes = sees_writes
        self._repeats_casts = repeats_casts
        self._storages = _Storages()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as hooks:
            if self._sees_writes:
                hooks.enter_context(self._storages)
            hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack))
            yield

    def _pack(self, tensor: Tensor) -> Tensor | _Saved:
        """Returns what autograd keeps in place of the tensor."""
        # The very tensor is kept, because an engine frees a weight's memory and gathers into it again.
        if _is_weight(tensor):
            return tensor
        if tensor.numel() < 2 or not is_plain(tensor):
            return tensor.detach()
        offset = int(tensor.storage_offset())
        cast = self._storages.casts.get(tensor.untyped_storage())
        if self._repeats_casts and cast and cast.dtype == tensor.dtype and not version(tensor):
            return _Saved(cast, tensor.shape, tensor.stride(), offset)
        copy = self._copy_of(tensor)
        if copy is None:
            return tensor.detach()
        return _Saved(copy, tensor.shape, tensor.stride(), offset - copy.span.start)

    def _copy_of(self, tensor: Tensor) -> _Copy | None:
        """Returns None if the host has no room for it."""
        base = tensor
        if tensor._base is not None:
            base = tensor._base
        span = _span_of(tensor)
        # With no dispatch mode, only the version tells of a write, and only the views of one base share that.
        owner: object = base
        if self._sees_writes:
            owner = tensor.untyped_storage()
        copies: weakref.WeakSet[_Copy] = self._storages.copies.setdefault(owner, weakref.WeakSet())
        for each in copies:
            is_current = each.version == version(tensor) and each.dtype == tensor.dtype
            if is_current and each.span.start <= span.start and span.stop <= each.span.stop:
                return each
        # The other views of a fused projection are saved next. A slice of a far larger tensor is alone.
        if base.dtype == tensor.dtype and is_plain(base) and len(_span_of(base)) <= 4 * len(span):
            span = range(min(span.start, _span_of(base).start), max(span.stop, _span_of(base).stop))
        size = len(span) * tensor.element_size()
        if not self._room.has_room_for(size):
            return None
        copy = _Copy(tensor, span)
        self._room.count(copy, size)
        copies.add(copy)
        return copy


def _unpack(saved: Tensor | _Saved) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return saved.source.values().as_strided(saved.shape, saved.strides, saved.offset)
