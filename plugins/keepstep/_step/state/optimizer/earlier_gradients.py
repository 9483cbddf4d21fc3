"""The gradients that are waiting when a step begins, which no replay would bring back after a failure.

They may be the sum of earlier batches, or stale ones that the step is about to clear. Only the step knows
which, so a redo must find each as the first attempt did. For each gradient, one of these holds:

    It is untouched      The tensor itself is kept while the engine resets.
    It has a copy        The copy is made on the host before a backward pass can add to it.
    It is lost           The step has changed it in another way, nearly always by clearing it. The redo may
                         clear it again, and is stopped if it uses it.
"""

import enum
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from keepstep._distributed import unless_out_of_memory
from keepstep._engines import FSDP1, Engine, Zero
from keepstep._patching import never_compiled, wrapped
from keepstep._step.state.model.weights import COPIED_BYTES
from keepstep._step.state.optimizer import lost_gradients
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._tensors import dense_values, is_plain, local, version
from keepstep._tree import read_all

# Gradients of no more than this in all are copied before the step, which then may do anything to them.
CHEAP_BYTES = 2**24


class _Fate(enum.Enum):
    UNTOUCHED = enum.auto()
    COPIED = enum.auto()
    # The next two are lost. The first was None when that was noticed.
    CLEARED = enum.auto()
    CHANGED = enum.auto()


class _Gradient:
    """It holds no reference to the gradient, whose memory `zero_grad` must still be able to free."""

    def __init__(self, parameter: Tensor, gradient: Tensor, engine: Engine) -> None:
        self.parameter = parameter
        self.fate = _Fate.UNTOUCHED
        self.copy: HostCopy | None = None
        # The tensor itself, only from before an engine's reset until after it.
        self.kept: Tensor | None = None
        values = dense_values(gradient)
        self.size = values.nbytes
        self.is_plain = is_plain(local(gradient))
        # Whether its use can be noticed once it is lost. FSDP1 reads gradients itself, in each forward pass.
        self.can_guard = self.is_plain and not isinstance(engine, FSDP1)
        # If not, this tells whether the change has done more than zero it. To read it syncs the device.
        self.has_other_values: Tensor | bool = False
        # FSDP1 makes new views of its gradients all the time, so a gradient is known by its memory.
        self._storage = weakref.ref(values.untyped_storage())
        self._offset = values.storage_offset()
        self._version = version(values)
        self._shape = values.shape
        self._strides = values.stride()
        self._dtype = values.dtype
        self._device = values.device
        self._spread = None
        if isinstance(gradient, DTensor):
            self._spread = (gradient.device_mesh, gradient.placements, gradient.shape, gradient.stride())

    def look(self) -> None:
        """Notices that an untouched gradient no longer is."""
        if self.fate is not _Fate.UNTOUCHED:
            return
        gradient = self.parameter.grad
        if gradient is None:
            self.fate = _Fate.CLEARED
            return
        values = dense_values(gradient)
        is_same = values.untyped_storage() is self._storage() and values.storage_offset() == self._offset
        if not is_same or version(values) != self._version:
            self.fate = _Fate.CHANGED
            if not self.is_plain:
                self.has_other_values = True
            elif not self.can_guard:
                self.has_other_values = values.any()

    def make_copy(self) -> None:
        assert self.parameter.grad is not None
        self.copy = HostCopy(local(self.parameter.grad))
        self.fate = _Fate.COPIED

    def is_within_reach(self) -> bool:
        """Tells whether backward can write to it. An engine writes to the whole of a shared buffer."""
        assert self.parameter.grad is not None
        return self.parameter.requires_grad or local(self.parameter.grad)._base is not None

    def rebuilt(self) -> Tensor:
        """Returns a new tensor with the copy's values, or with zeros if there is none."""
        values = torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device=self._device)
        if self.copy is None:
            values.zero_()
        else:
            self.copy.write_to(values)
        if self._spread is None:
            return values
        mesh, placements, shape, strides = self._spread
        return DTensor.from_local(values, mesh, placements, shape=shape, stride=strides)


class EarlierGradients:
    """Making it allocates nothing. No method syncs the device before a failure."""

    def __init__(self, engine: Engine, parameters: Sequence[Tensor]) -> None:
        self._engine = engine
        self._room = COPIED_BYTES
        self._gradients: list[_Gradient] = []
        if isinstance(engine, Zero):
            # It keeps all gradients in partitions of its own, and counts the passes that have added to them.
            self._has_hidden = bool(engine.gradient_stamp(parameters))
            return
        self._has_hidden = engine.has_hidden_gradients()
        for parameter, gradient in zip(parameters, read_all(parameters, "grad"), strict=True):
            if gradient is not None:
                self._gradients.append(_Gradient(parameter, gradient, engine))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds each attempt."""
        with ExitStack() as patches:
            if sum(each.size for each in self._gradients) <= CHEAP_BYTES:
                self._copy(self._untouched())
            if any(each.fate is not _Fate.COPIED for each in self._gradients):
                patches.enter_context(wrapped(torch.autograd, "backward", self._before_backward))
                patches.enter_context(lost_gradients.guarding(self._guarded()))
            yield

    @never_compiled
    def _before_backward(self, backward: Callable[..., None], *args: object, **kwargs: object) -> None:
        lost_gradients.refuse_if_left([each for each in self._guarded() if each.requires_grad])
        self._copy([each for each in self._untouched() if each.is_within_reach()])
        backward(*args, **kwargs)

    def _untouched(self) -> list[_Gradient]:
        for each in self._gradients:
            each.look()
        return [each for each in self._gradients if each.fate is _Fate.UNTOUCHED]

    def _guarded(self) -> list[Tensor]:
        """Returns the parameters whose gradients are lost, and that a redo can be kept from using."""
        lost = [each for each in self._gradients if each.fate in (_Fate.CLEARED, _Fate.CHANGED)]
        return [each.parameter for each in lost if each.can_guard]

    def _copy(self, gradients: Sequence[_Gradient]) -> None:
        """A redo needs them all, so none is copied unless all have room."""
        size = sum(each.size for each in gradients)
        if size > self._room:
            return
        self._room -= size
        with unless_out_of_memory():
            for each in gradients:
                if each.is_plain:
                    each.make_copy()

    def verify_cleared(self) -> None:
        """Raises unless a redo has cleared the lost gradients, before anything can step on them."""
        lost_gradients.refuse_if_left(self._guarded())

    def release(self) -> None:
        """Is called once there can be no redo. It frees the copies, and makes no more."""
        self._gradients = []

    # The rest follows a failure.

    def set_aside(self) -> None:
        """Precedes the engine's reset, which drops all gradients."""
        for each in self._untouched():
            each.kept = each.parameter.grad

    def restore(self) -> None:
        for each in self._gradients:
            if each.fate is _Fate.UNTOUCHED:
                each.parameter.grad = each.kept
                each.kept = None
            elif each.can_guard or (each.is_plain and each.fate is not _Fate.CLEARED):
                each.parameter.grad = each.rebuilt()

    def problem(self) -> str:
        """Says why `restore` has not brought back all that a redo may need. It is empty if it has."""
        if self._has_hidden:
            return f"it would lose gradients of earlier batches, which {self._engine.name} keeps by itself."
        if any(each.has_other_values for each in self._gradients):
            return lost_gradients.PROBLEM
        return ""
