"""The remedy of cutting a model's head and its loss by tokens, so that the logits are never whole."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from keepstep._containers.batches import mapped
from keepstep._distributed import InvalidAttempt
from keepstep._patching import wrapped
from keepstep._remedies.base import Refusal, Remedy, Shortage
from keepstep._remedies.head.cross_entropy import cross_entropy
from keepstep._remedies.head.deferred import Deferred
from keepstep._remedies.head.layers import find_heads
from keepstep._remedies.head.projection import (
    DIFFERENTIATES_TWICE,
    DoubleBackwardError,
    Project,
    Projection,
    is_worth_a_copy,
)
from keepstep._report import say
from keepstep._step.passes import PassHook, PassRunner
from keepstep._step.plan import Plan
from keepstep._step.step import Microbatch, Result, Step
from keepstep._step.window import Window
from keepstep._tensors import is_plain
from keepstep._tree import inside_compiled

Deferred.handlers["cross_entropy"] = cross_entropy

# Each chunk reads the head's whole weight, so many small ones are slow.
_FEW_CHUNKS = 8
_MANY_CHUNKS = 64
# A longer batch gets more chunks, and not larger ones.
_MOST_TOKENS = 16384


class HeadCutting(Remedy):
    """It owns the plan's `head_chunks`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # Why this rank needs whole logits, once an attempt has shown that.
        self._obstacle = ""
        self._was_on = False
        # The bytes of the latest attempt's largest chunk, in float32.
        self._largest = 0

    def escalate(self, plan: Plan, shortage: Shortage) -> Plan | Refusal:
        """It tries few chunks first, and many only if it was a chunk that did not fit."""
        if not self._layers():
            return Refusal()
        if self._obstacle:
            return Refusal(f"The logits cannot be cut by tokens, because {self._obstacle}.")
        chunks = plan.head_chunks
        if not chunks and shortage.progress.has_missed_the_head:
            return Refusal(
                "Cutting the logits by tokens cannot help: the head had not run when memory ran out."
            )
        if not chunks:
            return plan._replace(head_chunks=_FEW_CHUNKS)
        # The allocator rounds a request up, and torch prints it rounded.
        was_a_chunk = 0 < shortage.requested <= 1.1 * self._largest + 512
        if chunks < _MANY_CHUNKS and was_a_chunk and not shortage.progress.has_missed_the_head:
            return plan._replace(head_chunks=_MANY_CHUNKS)
        return Refusal("Cutting the logits by tokens was not enough.")

    def _layers(self) -> list[nn.Linear]:
        """One whose forward has been replaced, as for offloaded weights, may do more than multiply."""
        return [each for each in find_heads(self._model) if "forward" not in vars(each)]

    def announce(self, plan: Plan, shortage: Shortage) -> None:
        say(f"{shortage.headline} Redoing the batch with its logits in {plan.head_chunks} chunks.")

    def applied(
        self, plan: Plan, step: Step, window: Window, passes: PassRunner
    ) -> AbstractContextManager[object]:
        if not plan.head_chunks or self._obstacle:
            return nullcontext()
        return self._installed(plan.head_chunks, window, passes)

    applied_to_probes = applied

    @contextmanager
    def _installed(self, chunks: int, window: Window, passes: PassRunner) -> Iterator[None]:
        """Makes each head return deferred logits. Those that the user keeps stay valid afterwards."""
        self._was_on = True
        self._largest = 0
        projections: weakref.WeakSet[Projection] = weakref.WeakSet()
        layers = self._layers()
        with ExitStack() as patches:
            if not inside_compiled(self._model.modules()).isdisjoint(layers):
                # The compiled graph would go on running without the patches.
                patches.enter_context(torch.compiler.set_stance("force_eager"))
            for layer in layers:
                project = partial(self._project, layer, chunks, window, projections)
                patches.enter_context(wrapped(layer, "forward", torch.compiler.disable(project)))
            patches.enter_context(passes.hooked(_WholeOutputs()))
            try:
                yield
            except DoubleBackwardError:
                self._obstacle = DIFFERENTIATES_TWICE
                raise InvalidAttempt from None
        for projection in projections:
            projection.outlast_the_step()

    def _project(
        self,
        layer: nn.Linear,
        chunks: int,
        window: Window,
        projections: weakref.WeakSet[Projection],
        forward: Callable[[Tensor], Tensor],
        input: Tensor,
    ) -> Tensor:
        """Stands for a head's forward. It defers the logits if they are a plain product."""
        tokens = input.shape[:-1].numel()
        is_cast = torch.is_autocast_enabled(input.device.type)
        is_product = is_plain(input) and is_plain(layer.weight.detach()) and input.is_floating_point()
        if tokens < 2 or not is_product or not (is_cast or input.dtype == layer.weight.dtype):
            return forward(input)
        # The copy of a gathered weight would take the room that a split of the batch has made.
        if window.engine.gathers and not is_worth_a_copy(input, layer.weight):
            return forward(input)
        size = math.ceil(min(tokens, _MOST_TOKENS) / chunks)
        self._largest = max(self._largest, 4 * size * layer.out_features)
        projection = Projection(input, layer.weight, layer.bias, size, window.engine.gathers)
        projections.add(projection)
        logits: Tensor = Project.apply(input, layer.weight, layer.bias, projection)  # type: ignore[no-untyped-call]
        return logits

    def relax(self, plan: Plan, passes: int) -> Plan | None:
        if not plan.head_chunks:
            return None
        if plan.head_chunks > _FEW_CHUNKS:
            return plan._replace(head_chunks=_FEW_CHUNKS)
        return plan._replace(head_chunks=0)

    def metrics(self, plans: Mapping[str, Plan], retries: int) -> dict[str, int]:
        if not self._was_on:
            return {}
        return {"head_chunks": _most_chunks(plans)}

    def summary(self, plans: Mapping[str, Plan]) -> str:
        if chunks := _most_chunks(plans):
            return f"The logits are computed in {chunks} chunks."
        return ""


def _most_chunks(plans: Mapping[str, Plan]) -> int:
    return max((plan.head_chunks for plan in plans.values()), default=0)


class _WholeOutputs(PassHook):
    """What an evaluation returns is there to be read, and that must not be what runs out of memory."""

    def around(self, run: Callable[[], Result], window: Window, step: Step, microbatch: Microbatch) -> Result:
        result = run()
        if window.is_training:
            return result
        return result._replace(outputs=mapped(result.outputs, _computed))


def _computed(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Deferred):
        return tensor.whole()
    return tensor
