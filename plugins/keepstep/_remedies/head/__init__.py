"""The remedy of cutting a model's head and its loss by tokens, so that the logits are never whole."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._containers.batches import mapped
from keepstep._distributed import Redo
from keepstep._patching import wrapped
from keepstep._remedies.base import Refusal, Remedy, Shortage
from keepstep._remedies.head.cross_entropy import cross_entropy
from keepstep._remedies.head.deferred import Deferred
from keepstep._remedies.head.layers import find_heads
from keepstep._remedies.head.projection import NeedsWholeLogits, Project, Projection, is_worth_a_copy
from keepstep._report import say
from keepstep._step.interface import Result, Step
from keepstep._step.passes import PassRunner
from keepstep._step.window import Window
from keepstep._tensors import is_plain
from keepstep._tree import inside_compiled

Deferred.handlers["cross_entropy"] = cross_entropy

# Each chunk reads the head's whole weight, so many small ones are slow.
_FEW_CHUNKS = 8
_MANY_CHUNKS = 64
_MOST_TOKENS = 16384  # A longer batch gets more chunks, and not larger ones.


class HeadCutting(Remedy):
    def __init__(self, model: nn.Module) -> None:
        self.chunks: dict[str, int] = defaultdict(int)  # for each label. 0 while the logits are whole.
        self._model = model
        self._obstacle = ""
        self._was_on = False
        self._largest = 0  # bytes of a chunk in float32, in the latest attempt

    def propose(self, shortage: Shortage) -> int:
        if not self._layers():
            raise Refusal
        if self._obstacle:
            raise Refusal(f"The logits cannot be cut by tokens, because {self._obstacle}.")
        chunks = self.chunks[shortage.step.label]
        if not chunks and shortage.progress.has_missed_the_head:
            raise Refusal(
                "Cutting the logits by tokens cannot help: the head had not run when memory ran out."
            )
        if not chunks:
            return _FEW_CHUNKS
        # The allocator rounds a request up, and torch prints it rounded.
        was_a_chunk = 0 < shortage.requested <= 1.1 * self._largest + 512
        if chunks < _MANY_CHUNKS and was_a_chunk and not shortage.progress.has_missed_the_head:
            return _MANY_CHUNKS
        raise Refusal("Cutting the logits by tokens was not enough.")

    def _layers(self) -> list[nn.Linear]:
        """One whose forward has been replaced, as for offloaded weights, may do more than multiply."""
        return [each for each in find_heads(self._model) if "forward" not in vars(each)]

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        self.chunks[shortage.step.label] = max(proposals)
        say(f"{shortage.headline} Redoing the batch with its logits in {max(proposals)} chunks.")

    def around_passes(self, step: Step, window: Window, passes: PassRunner) -> AbstractContextManager[object]:
        if not self.chunks[step.label] or self._obstacle:
            return nullcontext()
        return self._installed(step, window, passes)

    around_probes = around_passes

    @contextmanager
    def _installed(self, step: Step, window: Window, passes: PassRunner) -> Iterator[None]:
        self._was_on = True
        self._largest = 0
        projections: weakref.WeakSet[Projection] = weakref.WeakSet()
        layers = self._layers()
        with ExitStack() as patches:
            if not inside_compiled(self._model.modules()).isdisjoint(layers):
                patches.enter_context(torch.compiler.set_stance("force_eager"))  # its graph would not change
            for layer in layers:
                project = partial(self._project, layer, self.chunks[step.label], window, projections)
                patches.enter_context(wrapped(layer, "forward", torch.compiler.disable(project)))
            patches.enter_context(wrapped(passes, "run", _run))
            try:
                yield
            except NeedsWholeLogits as obstacle:
                self._obstacle = str(obstacle)
                raise Redo from None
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
        tokens = input.shape[:-1].numel()
        is_cast = torch.is_autocast_enabled(input.device.type)
        is_product = is_plain(input) and is_plain(layer.weight.detach()) and input.is_floating_point()
        if tokens < 2 or not is_product or not (is_cast or input.dtype == layer.weight.dtype):
            return forward(input)
        # The copy of a gathered weight would take the room that a split of the batch has made.
        if window.engine.gathers and not is_worth_a_copy(input, layer.weight):
            return forward(input)
        size = -(-min(tokens, _MOST_TOKENS) // chunks)
        self._largest = max(self._largest, 4 * size * layer.out_features)
        projection = Projection(input, layer.weight, layer.bias, size, window.engine.gathers)
        projections.add(projection)
        logits: Tensor = Project.apply(input, layer.weight, layer.bias, projection)  # type: ignore[no-untyped-call]
        return logits

    def ease(self, step: Step, passes: int) -> bool:
        chunks = self.chunks[step.label]
        self.chunks[step.label] = _FEW_CHUNKS if chunks > _FEW_CHUNKS else 0
        return chunks > 0

    def agree(self, coordinator: Any) -> None:
        (self.chunks["eval"],) = max(coordinator.distinct([self.chunks["eval"]]))

    def metrics(self, retries: int) -> dict[str, int]:
        return {"head_chunks": max(self.chunks.values())} if self._was_on else {}

    def summary(self) -> str:
        if chunks := max(self.chunks.values(), default=0):
            return f"The logits are computed in {chunks} chunks."
        return ""


def _run(run: Callable[..., Result], window: Window, *args: Any) -> Result:
    """What an evaluation returns is there to be read, and that must not be what runs out of memory."""
    result = run(window, *args)
    if window.is_training:
        return result
    return result._replace(outputs=mapped(result.outputs, _computed))


def _computed(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Deferred):
        return tensor.whole()
    return tensor
