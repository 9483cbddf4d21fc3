"""Cross-entropy of deferred logits. It is a sum over tokens, so a chunk of them at a time is enough."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from keepstep._remedies.head.deferred import Chunk, Deferred, Multiple, Recipe, chunks
from keepstep._remedies.head.projection import Context, Gradients, Projection, begin_backward


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> object:
    """Stands for torch's function. It declines unless it is given a row and a class for each token."""
    if not isinstance(input, Deferred) or input.is_computed or input.ndim != 2:
        return NotImplemented
    if target.shape != input.shape[:1] or target.dtype is not torch.int64 or target.device != input.device:
        return NotImplemented
    if any(each is not None for each in (weight, size_average, reduce)):
        return NotImplemented
    if reduction not in ("none", "sum", "mean"):
        return NotImplemented
    call = _LossCall(input.recipe(), target.clone(), ignore_index, label_smoothing)
    looks_ahead = reduction != "none" and input.requires_grad and torch.is_grad_enabled()
    loss = _CrossEntropy.apply(input, call, reduction != "none", looks_ahead)  # type: ignore[no-untyped-call]
    if reduction == "mean":
        loss = loss / (target != ignore_index).sum()
    if torch.is_autocast_enabled(input.device.type):
        return loss
    return loss.to(input.dtype)


class _LossCall(NamedTuple):
    """The arguments of one call of the loss."""

    logits: Recipe
    target: Tensor
    ignore_index: int
    smoothing: float

    def log_probabilities(self, chunk: Chunk) -> Tensor:
        logits = self.logits.rows(chunk)
        return logits.log_softmax(1, torch.promote_types(logits.dtype, torch.float32))

    def losses(self, chunk: Chunk, log_probabilities: Tensor) -> Tensor:
        target = self.target[chunk.tokens]
        losses = functional.nll_loss(
            log_probabilities, target, ignore_index=self.ignore_index, reduction="none"
        )
        if not self.smoothing:
            return losses
        uniform = -log_probabilities.mean(1).masked_fill(target == self.ignore_index, 0)
        return losses.lerp(uniform, self.smoothing)

    def gradient(self, chunk: Chunk, log_probabilities: Tensor, of_losses: Tensor | None = None) -> Tensor:
        """Returns the logits' gradient, given that of each token's loss. It overwrites its argument."""
        target = self.target[chunk.tokens, None]
        is_ignored = target == self.ignore_index
        gradient = log_probabilities.exp_()
        if self.smoothing:
            gradient -= self.smoothing / gradient.shape[1]
        at_target = gradient.new_full(target.shape, self.smoothing - 1)
        gradient.scatter_add_(1, target.masked_fill(is_ignored, 0), at_target)
        if of_losses is None:
            factors = gradient.new_ones(target.shape)
        else:
            factors = of_losses[chunk.tokens, None]
        return gradient.mul_(factors.masked_fill(is_ignored, 0))


class _Saved(NamedTuple):
    """What the loss's backward needs from its forward."""

    call: _LossCall
    products: dict[Projection, Gradients]
    # These describe the logits.
    shape: torch.Size
    dtype: torch.dtype


class _CrossEntropy(torch.autograd.Function):
    """Its gradient is deferred too, since that is as large as the logits."""

    @staticmethod
    def forward(
        context: Context[_Saved], logits: Deferred, call: _LossCall, adds_up: bool, looks_ahead: bool
    ) -> Tensor:
        """If it `looks_ahead`, it makes the head's gradients now, which saves computing the logits twice.

        Backward uses them only if what arrives at the head is a multiple of this loss's own gradient.
        """
        products = {}
        if looks_ahead:
            products = {each: Gradients(each) for each in call.logits.projections}
        losses = []
        for chunk in chunks(logits.tokens, call.logits.chunk_size, logits.device):
            log_probabilities = call.log_probabilities(chunk)
            chunk.projected.clear()
            losses.append(call.losses(chunk, log_probabilities))
            if products:
                call.gradient(chunk, log_probabilities)
            for each in products.values():
                each.add(chunk, log_probabilities)
            del log_probabilities
        context.saved = _Saved(call, products, logits.shape, logits.dtype)
        if adds_up:
            return torch.cat(losses).sum()
        return torch.cat(losses)

    @staticmethod
    def backward(context: Context[_Saved], of_loss: Tensor) -> tuple[Tensor | None, ...]:
        call, products, shape, dtype = begin_backward(context)
        of_losses = of_loss.clone().expand(shape[0])

        def rows(chunk: Chunk) -> Tensor:
            gradient: Tensor = call.gradient(chunk, call.log_probabilities(chunk), of_losses)
            return gradient.to(dtype)

        multiple = None
        if products:
            # A mean over no labels hands back an infinite factor, and torch's gradient is zero all the same.
            has_labels = (call.target != call.ignore_index).any()
            multiple = Multiple(products, torch.where(has_labels, of_loss, 0))
        recipe = Recipe(rows, call.logits.chunk_size, multiple=multiple)
        return Deferred.of(recipe, shape, dtype, of_loss.device), None, None, None
