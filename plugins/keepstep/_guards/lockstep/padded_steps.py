"""A manual step for which some ranks have no batch.

No stand-in can know which optimizers such a step would run, or when. So a rank with no batch runs the step on
an example, and its gradients become zeros as they reach the weights. Those of the other ranks are scaled up
there, so that the engine's average is over the ranks that have a batch.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from keepstep._containers.batches import tensors
from keepstep._distributed import Coordinator
from keepstep._errors import BatchError
from keepstep._frames import calling_line, is_in_users_collective
from keepstep._patching import never_compiled, wrapped
from keepstep._step import Window
from keepstep._step.state.values.host_copies import HostCopy

_UNEVEN = "Lockstep cannot leave out a rank that has run out of data"
_ADVICE = "Give all ranks equally many batches."


@contextmanager
def weighted(weight: float, window: Window, ranks: Coordinator) -> Iterator[None]:
    """Surrounds the step on all ranks. The `weight` is 0 on one that has no batch."""
    if any(isinstance(module, nn.SyncBatchNorm) and module.training for module in window.saver.modules):
        raise BatchError(f"{_UNEVEN}: SyncBatchNorm would count its example. {_ADVICE}")
    with ExitStack() as around:
        around.enter_context(wrapped(torch.autograd, "backward", _Weighting(weight).backward))
        ranks.on_collective = _refuse_users_collective
        around.callback(setattr, ranks, "on_collective", None)
        if not weight:
            around.enter_context(_without_statistics(window))
        yield


def _refuse_users_collective(operator: str, number: int) -> None:
    if operator != "barrier" and is_in_users_collective(sys._getframe()):
        raise BatchError(f"{_UNEVEN}: the collective at {calling_line()} would count its example. {_ADVICE}")


@contextmanager
def _without_statistics(window: Window) -> Iterator[None]:
    """Keeps the example out of metrics and running statistics.

    All else that the step changes stays, since it may have to move on as on the other ranks. A count of the
    critic's steps is such a thing, and so is the vector of a spectral norm.
    """
    effects = window.saver.side_effects(())
    tracking = [module for module in window.saver.modules if vars(module).get("track_running_stats")]
    copies = [(buffer, HostCopy(buffer)) for module in tracking for buffer in module.buffers(recurse=False)]
    yield
    effects.restore_metrics()
    for buffer, copy in copies:
        copy.write_to(buffer)


class _Weighting:
    """Scales what each backward pass adds to the parameters.

    To scale the loss instead would also scale a gradient that the step takes for an input, and would count
    twice where it hands one pass's gradient on to the next.
    """

    def __init__(self, weight: float) -> None:
        self._weight = weight
        # A reentrant checkpoint runs a backward pass inside another, and both may reach one parameter.
        self._hooked: set[Node] = set()

    @never_compiled
    def backward(
        self, backward: Callable[..., None], tensors: object, *args: object, **kwargs: object
    ) -> None:
        with ExitStack() as hooks:
            for node in _accumulators_behind(tensors):
                if node not in self._hooked:
                    self._hooked.add(node)
                    hooks.callback(self._hooked.remove, node)
                    hooks.enter_context(node.register_prehook(self._scaled))
            backward(tensors, *args, **kwargs)

    def _scaled(self, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None]:
        (gradient,) = gradients
        if gradient is None:
            return (None,)
        if not self._weight:
            # The example may give a NaN, which no factor would take out.
            return (torch.zeros_like(gradient),)
        return (gradient * self._weight,)


def _accumulators_behind(outputs: object) -> Iterator[Node]:
    """Yields the nodes of the graph that add to the gradient of a parameter."""
    pending: list[Any] = [get_gradient_edge(each).node for _, each in tensors(outputs) if each.requires_grad]
    if isinstance(outputs, GradientEdge):
        pending.append(outputs.node)
    seen = set(pending)
    while pending:
        node = pending.pop()
        if isinstance(getattr(node, "variable", None), nn.Parameter):
            yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
