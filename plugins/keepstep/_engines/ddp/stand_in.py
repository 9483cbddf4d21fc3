"""Standing in under DDP.

The reducer works through its buckets in a fixed order, and waits at the first that lacks a gradient. So
reductions need no events: after its own backward, a rank gives zeros to the parameters that it has skipped.
The only event is the broadcast of the buffers before a second call of the model in one pass.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._engines.ddp import DDP
from keepstep._engines.ddp.hooks import suspend_hooks
from keepstep._engines.stand_in import GATHER, Event, StandIn, bits, thawed
from keepstep._errors import UnsupportedError
from keepstep._patching import require

_BROADCAST_BUFFERS = Event(GATHER)


class _ZeroGradients(torch.autograd.Function):
    """Gives each parameter a gradient of zeros through autograd, which is all that the reducer listens to."""

    @staticmethod
    def forward(ctx: Any, sparse: list[bool], *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        ctx.sparse = sparse
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = []
        for parameter, is_sparse in zip(ctx.parameters, ctx.sparse, strict=True):
            zeros = torch.zeros_like(parameter)
            if is_sparse:
                zeros = zeros.to_sparse(1)
            gradients.append(zeros)
        return None, *gradients


class DDPStandIn(StandIn):
    """A forward pass with gradients *arms* the reducer, which then expects a gradient for each parameter."""

    def __init__(self, engine: DDP, names: Mapping[nn.Module, str], cleanup: ExitStack) -> None:
        super().__init__(engine, names, cleanup)
        ddp = engine.model
        self._ddp = ddp
        owners = _owners_of_reduced(engine, names)
        self._parameters = list(owners)
        self._is_sparse = [getattr(module, "sparse", False) is True for module in owners.values()]
        # One more bit of `absent` tells that this rank's DDP would not broadcast at its next call.
        self._no_broadcast_bit = 1 << len(owners)
        self.owners = [*(names[module] for module in owners.values()), ""]
        self._thread = threading.current_thread()
        # Hooks list the parameters that get a gradient, but only once `grad is None` can no longer tell.
        self._received: list[Tensor] | None = None
        # The remaining fields describe the pass in progress.
        self._training = False
        self._is_armed = False
        self._had_gradient: set[int] = set()  # the ids of the parameters that had one before backward
        self._absent = 0
        self._reduced_buckets = 0

        require(ddp, "_check_sync_bufs_pre_fwd _sync_buffers _sync_module_buffers")
        require(ddp, "_assign_modules_buffers _default_broadcast_coalesced")
        require(ddp.reducer, "_check_reducer_finalized")
        require(torch.autograd.grad_mode, "_unsafe_preserve_version_counter")
        require(torch._C, "_current_graph_task_id")
        if ddp.static_graph or ddp._delay_all_reduce_params or getattr(ddp, "_use_python_reducer", False):
            raise UnsupportedError("DDP's static_graph, delayed all-reduce and Python reducer fix one path.")
        self.intercept(ddp, "_check_sync_bufs_pre_fwd", self._before_call)

    def begin(self, training: bool) -> None:
        # DDP would broadcast the buffers in its first call, which some ranks may never make.
        if self._ddp._check_sync_bufs_pre_fwd():
            self._ddp._sync_buffers()
        self._ddp.require_forward_param_sync = False  # A call that arms the reducer sets it again.
        self._training = training
        self._is_armed = False
        self._absent = 0
        self._reduced_buckets = 0

    def _before_call(self, is_broadcast_due: Callable[[], bool]) -> bool:
        """Broadcasts the buffers as an event if that is due, and tells DDP that it need not."""
        ddp = self._ddp
        # Each call overwrites the flag, and one under `no_grad` clears it although the reducer stays armed.
        self._is_armed |= ddp.require_forward_param_sync
        if is_broadcast_due() and not hasattr(ddp, "buffer_hook"):
            self.need(_BROADCAST_BUFFERS)
            ddp._assign_modules_buffers()
            # An earlier call has saved them for backward, and older versions of torch count this as a write.
            with torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(ddp.modules_buffers)):
                ddp._sync_buffers()
        return False

    @torch.no_grad()
    def serve(self, event: Event) -> None:
        """It broadcasts copies, since this rank has made no call that would overwrite its buffers."""
        self._ddp._assign_modules_buffers()
        self._ddp._default_broadcast_coalesced([buffer.clone() for buffer in self._ddp.modules_buffers])

    def begin_backward(self, has_loss: bool) -> None:
        self._is_armed |= self._ddp.require_forward_param_sync
        if not self._ddp.require_backward_grad_sync:
            return
        self._had_gradient = {id(parameter) for parameter in self._parameters if parameter.grad is not None}
        if self._received is not None:
            self._received.clear()
        elif self._had_gradient or self._ddp.find_unused_parameters:
            self._received = []
            for parameter in self._parameters:
                with thawed(parameter):
                    hook = parameter.register_post_accumulate_grad_hook(self._received.append)
                self.cleanup.enter_context(hook)

    def end_backward(self, has_loss: bool) -> None:
        ddp = self._ddp
        if not ddp.require_backward_grad_sync or not self._parameters:
            return
        if has_loss and self._has_reduced_all():
            return
        missing = self._missing()
        self._absent = 0
        for index in missing:
            if id(self._parameters[index]) not in self._had_gradient:
                self._absent |= 1 << index
        is_armed = self._is_armed or ddp.require_forward_param_sync
        if not (has_loss and is_armed):
            self._give_zeros(range(len(self._parameters)), arm=True)
        elif missing and not ddp.find_unused_parameters:  # With that option, DDP has filled in by itself.
            self._give_zeros(missing, arm=False)

    def _has_reduced_all(self) -> bool:
        """Whether every parameter certainly had a gradient. It spares a healthy step a look at each."""
        if not self._reduced_buckets or self._ddp.find_unused_parameters:
            return False
        try:
            self._ddp.reducer._check_reducer_finalized()
        except RuntimeError:
            return False
        return not self._ddp._comm_hooks and self._is_armed

    def _missing(self) -> list[int]:
        """Returns the indices of the parameters to which this rank's backward has given no gradient."""
        if self._received is None:
            return [index for index, parameter in enumerate(self._parameters) if parameter.grad is None]
        received = set(map(id, self._received))
        return [index for index, parameter in enumerate(self._parameters) if id(parameter) not in received]

    def _give_zeros(self, indices: Iterable[int], arm: bool) -> None:
        """Runs a backward pass of zeros, after which the reducer sends the buckets that peers wait for."""
        parameters = []
        sparse = []
        for index in indices:
            parameters.append(self._parameters[index])
            sparse.append(self._is_sparse[index])
        with ExitStack() as undo, torch.enable_grad():
            for parameter in parameters:
                suspend_hooks(parameter, undo)
                undo.enter_context(thawed(parameter))
            output = _ZeroGradients.apply(sparse, *parameters)  # type: ignore[no-untyped-call]
            if arm:
                self._arm(output)
            output.backward()

    def _arm(self, output: Tensor) -> None:
        """Does to the reducer what a call of the model would have done."""
        self._ddp.reducer.prepare_for_forward()
        if self._ddp.find_unused_parameters:
            self._ddp.reducer.prepare_for_backward([output])
        else:
            self._ddp.reducer.prepare_for_backward([])

    def is_reducing(self) -> bool:
        """The reducer calls from C++ during backward, whereas the user calls through `torch.distributed`.

        A communication hook calls as the user does, so with one every collective in backward counts as DDP's.
        """
        is_in_backward = torch._C._current_graph_task_id() != -1
        if not is_in_backward and threading.current_thread() is self._thread:
            return False
        frame = sys._getframe()
        while frame.f_back and frame.f_globals["__name__"].startswith("keepstep."):
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("torch.distributed") and not self._ddp._comm_hooks:
            return False
        self._reduced_buckets += 1
        return True

    def progress(self) -> str:
        return f", after {self._reduced_buckets} of DDP's buckets"

    @torch.no_grad()
    def take_buffers_from(self, rank: int) -> None:
        """DDP would go on to overwrite every rank's buffers with rank 0's, which have learnt nothing."""
        if self._ddp.broadcast_buffers and self._ddp.modules_buffers:
            self._ddp._assign_modules_buffers()
            self._ddp._sync_module_buffers(rank)

    def absent(self) -> int:
        if self._is_armed and not self._ddp.require_forward_param_sync:
            return self._absent | self._no_broadcast_bit
        return self._absent

    def finish(self, absent_everywhere: int, is_irregular: bool) -> None:
        # All ranks must agree on whether the next pass broadcasts, whichever calls each has made.
        has_synced = self._training and self._ddp.require_backward_grad_sync
        self._ddp.require_forward_param_sync = has_synced and not absent_everywhere & self._no_broadcast_bit
        for index in bits(absent_everywhere & ~self._no_broadcast_bit):
            self._parameters[index].grad = None


def _owners_of_reduced(engine: DDP, modules: Iterable[nn.Module]) -> dict[Tensor, nn.Module]:
    """Returns each parameter that has a bucket, with a module that holds it."""
    reduced = set(engine.model._module_parameters) - engine.frozen_for_good()
    owners: dict[Tensor, nn.Module] = {}
    for module in modules:
        for parameter in module._parameters.values():
            if parameter is not None and parameter in reduced:
                owners[parameter] = module
    return owners
