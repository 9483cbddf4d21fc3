"""DDP reduces its buckets in a fixed order, so a rank only has to finish the ones that it left open."""

import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from keepstep._engines.stand_in import GATHER, Event, StandIn, bits, thawed
from keepstep._errors import UnsupportedError
from keepstep._patching import require


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sparse: list[bool], *parameters: Tensor) -> Tensor:
        ctx.parameters, ctx.sparse = parameters, sparse
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        zeros = (torch.zeros_like(parameter) for parameter in ctx.parameters)
        return None, *(z.to_sparse(1) if sparse else z for z, sparse in zip(zeros, ctx.sparse, strict=True))


class DDPStandIn(StandIn):
    def set_up(self) -> None:
        self._ddp = ddp = self.engine.model
        reduced = set(ddp._module_parameters) - self.engine.frozen_for_good()
        owned = {id(p): (p, m) for m in self.names for p in m._parameters.values() if p in reduced}
        self._parameters: list[Any] = [parameter for parameter, _ in owned.values()]
        self._sparse = [getattr(module, "sparse", False) is True for _, module in owned.values()]
        self.owners = [self.names[module] for _, module in owned.values()]
        # One more bit of `absent` tells that this rank's DDP would not broadcast at its next call.
        self._quiet_bit = 1 << len(self.owners)
        self.owners.append("")
        self._is_armed = False  # whether a call in this pass has prepared the reducer
        self._arrived: list[Tensor] | None = None  # set once gradients cannot tell by being None
        self._had_gradient: set[int] = set()
        self._absent = self._buckets = 0
        self._thread = threading.current_thread()
        self._training = False
        require(
            ddp, "_sync_buffers _assign_modules_buffers _sync_module_buffers _default_broadcast_coalesced"
        )
        require(ddp.reducer, "_check_reducer_finalized")
        require(torch.autograd.grad_mode, "_unsafe_preserve_version_counter")
        require(torch._C, "_current_graph_task_id")
        if ddp.static_graph or ddp._delay_all_reduce_params or getattr(ddp, "_use_python_reducer", False):
            raise UnsupportedError("DDP's static_graph, delayed all-reduce and Python reducer fix one path.")
        self.intercept(ddp, "_check_sync_bufs_pre_fwd", self._before_call)

    def _before_call(self, is_broadcast_due: Callable[[], bool]) -> bool:
        """`begin` has broadcast the buffers for the first call. Peers may have to serve a later call's."""
        ddp = self._ddp
        # Each call overwrites the flag, and one under `no_grad` clears it although the reducer stays armed.
        self._is_armed |= ddp.require_forward_param_sync
        if is_broadcast_due() and not hasattr(ddp, "buffer_hook"):
            self.need((GATHER, 0))
            ddp._assign_modules_buffers()
            # An earlier call has saved them for backward, and older versions of torch count this as a write.
            with torch.autograd.grad_mode._unsafe_preserve_version_counter(tuple(ddp.modules_buffers)):
                ddp._sync_buffers()
        return False

    @torch.no_grad()
    def serve(self, event: Event) -> None:
        self._ddp._assign_modules_buffers()
        self._ddp._default_broadcast_coalesced([buffer.clone() for buffer in self._ddp.modules_buffers])

    def modules(self, event: Event) -> Iterable[str]:
        return ()

    def begin(self, training: bool) -> None:
        if self._ddp._check_sync_bufs_pre_fwd():
            self._ddp._sync_buffers()
        self._ddp.require_forward_param_sync = False  # a forward that arms the reducer sets it
        self._absent, self._buckets, self._training = 0, 0, training
        self._is_armed = False

    def begin_backward(self, has_loss: bool) -> None:
        self._is_armed |= self._ddp.require_forward_param_sync
        if not self._ddp.require_backward_grad_sync:
            return
        self._had_gradient = {id(parameter) for parameter in self._parameters if parameter.grad is not None}
        if self._arrived is None and (self._had_gradient or self._ddp.find_unused_parameters):
            self._arrived = []
            for parameter in self._parameters:
                with thawed(parameter):
                    hook = parameter.register_post_accumulate_grad_hook(self._arrived.append)
                self.cleanup.enter_context(hook)
        if self._arrived is not None:
            self._arrived.clear()

    def end_backward(self, has_loss: bool) -> None:
        ddp, parameters = self._ddp, self._parameters
        if not ddp.require_backward_grad_sync or not parameters:
            return
        if has_loss and self._buckets and not ddp.find_unused_parameters and self._is_complete():
            return
        if self._arrived is None:
            missing = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
        else:
            arrived = set(map(id, self._arrived))
            missing = [index for index, parameter in enumerate(parameters) if id(parameter) not in arrived]
        self._absent = sum(1 << index for index in missing if id(parameters[index]) not in self._had_gradient)
        if not (has_loss and (self._is_armed or ddp.require_forward_param_sync)):
            self._give_zeros(range(len(parameters)), arm=True)
        elif missing and not ddp.find_unused_parameters:
            self._give_zeros(missing, arm=False)

    def _is_complete(self) -> bool:
        """Cheaper than looking at every parameter."""
        try:
            self._ddp.reducer._check_reducer_finalized()
        except RuntimeError:
            return False
        return not self._ddp._comm_hooks and self._is_armed

    def _give_zeros(self, indices: Any, arm: bool) -> None:
        parameters = [self._parameters[index] for index in indices]
        with ExitStack() as undo, torch.enable_grad():
            for parameter in parameters:
                for hooks in filter(None, (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)):
                    undo.callback(hooks.update, dict(hooks))  # the user's could turn zeros into anything
                    hooks.clear()
                undo.enter_context(thawed(parameter))
            sparse = [self._sparse[index] for index in indices]
            token = _ZeroGradients.apply(sparse, *parameters)  # type: ignore[no-untyped-call]
            if arm:
                self._ddp.reducer.prepare_for_forward()
                self._ddp.reducer.prepare_for_backward([token] if self._ddp.find_unused_parameters else [])
            token.backward()

    def is_reducing(self) -> bool:
        """The reducer calls from C++. A communication hook calls from Python, like the user."""
        if torch._C._current_graph_task_id() == -1 and threading.current_thread() is self._thread:
            return False
        frame = sys._getframe()
        while frame.f_back and frame.f_globals["__name__"].startswith("keepstep."):
            frame = frame.f_back
        is_from_python = frame.f_globals["__name__"].startswith("torch.distributed")
        is_reducer = bool(self._ddp._comm_hooks) or not is_from_python
        self._buckets += is_reducer
        return is_reducer

    def progress(self) -> str:
        return f", after {self._buckets} of DDP's buckets"

    @torch.no_grad()
    def take_buffers_from(self, rank: int) -> None:
        """DDP would go on to overwrite every rank's with those of rank 0, which have learnt nothing."""
        if self._ddp.broadcast_buffers and self._ddp.modules_buffers:
            self._ddp._assign_modules_buffers()
            self._ddp._sync_module_buffers(rank)

    def absent(self) -> int:
        if self._is_armed and not self._ddp.require_forward_param_sync:
            return self._absent | self._quiet_bit
        return self._absent

    def finish(self, absent_everywhere: int, is_irregular: bool) -> None:
        has_synced = self._training and self._ddp.require_backward_grad_sync
        self._ddp.require_forward_param_sync = has_synced and not absent_everywhere & self._quiet_bit
        for index in bits(absent_everywhere & ~self._quiet_bit):
            self._parameters[index].grad = None
