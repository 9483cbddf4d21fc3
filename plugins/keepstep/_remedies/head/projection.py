"""The head's linear layer, with deferred logits as its output."""

from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from keepstep._errors import UnsupportedError
from keepstep._remedies.head.deferred import Chunk, Deferred, Recipe, chunks
from keepstep._step.state.values.host_copies import HostCopy
from keepstep._tensors import version

T = TypeVar("T")

DIFFERENTIATES_TWICE = "the step differentiates through their gradient"


class DoubleBackwardError(Exception):
    """Deferred logits have no second derivative. It is raised inside autograd, and ends that backward."""


class Context(Protocol[T]):
    """What an autograd function of the head keeps from its forward for its backward."""

    saved: T | None

    def set_materialize_grads(self, value: bool) -> None: ...


def _dtype_of_product(hidden: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(hidden.device.type) and hidden.dtype is not torch.float64:
        return torch.get_autocast_dtype(hidden.device.type)
    return hidden.dtype


def is_worth_a_copy(hidden: Tensor, weight: Tensor) -> bool:
    """Deferring spares two float32 tensors like the logits: the log-probabilities and their gradient."""
    spared = 2 * 4 * hidden.shape[:-1].numel() * len(weight)
    return spared > weight.numel() * _dtype_of_product(hidden).itemsize


class Projection:
    """One call of the layer. It holds what the logits are made from for as long as they may be read."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk_size: int, is_gathered: bool
    ) -> None:
        """If it `is_gathered`, the engine frees the weight as soon as the layer returns."""
        self.chunk_size = chunk_size
        self.needs_gradient = [each is not None and each.requires_grad for each in (hidden, weight, bias)]
        self.dtype = _dtype_of_product(hidden)
        self.hidden = hidden.detach().to(self.dtype, copy=True).reshape(-1, hidden.shape[-1])
        self._bias = None
        if bias is not None:
            self._bias = bias.detach().to(self.dtype, copy=True)
        self._weight: Tensor | HostCopy = weight.detach().to(self.dtype, copy=is_gathered)
        # Whether it is the layer's own memory, which the optimizer will write to.
        self._is_shared = weight.dtype == self.dtype and not is_gathered
        self._version = version(self._weight)

    def weight(self) -> Tensor:
        """Returns the weight as it was at the call, or raises if that is lost."""
        if isinstance(self._weight, HostCopy):
            self._weight = self._weight.values.to(self.hidden.device)
        elif self._is_shared and version(self._weight) != self._version:
            raise UnsupportedError(
                "These logits were left to be computed later, for lack of memory, and the head's weight has "
                "changed since. Read them before you change it."
            )
        return self._weight

    def outlast_the_step(self) -> None:
        """The user holds the logits, and may read them after the optimizer has changed the weight."""
        if self._is_shared and self.needs_gradient[1]:
            self._weight = HostCopy(self.weight())
            self._is_shared = False

    def rows(self, chunk: Chunk) -> Tensor:
        """Computes the logits of one chunk."""
        if self not in chunk.projected:
            with torch.autocast(self.hidden.device.type, enabled=False):
                chunk.projected[self] = functional.linear(
                    self.hidden[chunk.tokens], self.weight(), self._bias
                )
        return chunk.projected[self]


class Gradients:
    """Adds up the gradients of a projection's input, weight and bias from chunks of the logits' gradient."""

    def __init__(self, projection: Projection) -> None:
        self._projection = projection
        weight = projection.weight()
        # Half precision would round the sum once for each chunk.
        dtype = torch.promote_types(projection.dtype, torch.float32)
        shapes = (projection.hidden.shape, weight.shape, weight.shape[:1])
        self._sums: list[Tensor | None] = [None, None, None]
        for index, shape in enumerate(shapes):
            if projection.needs_gradient[index]:
                self._sums[index] = weight.new_zeros(shape, dtype=dtype)

    def add(self, chunk: Chunk, gradient: Tensor) -> None:
        projection = self._projection
        of_hidden, of_weight, of_bias = self._sums
        gradient = gradient.to(projection.dtype)
        with torch.autocast(gradient.device.type, enabled=False):
            if of_hidden is not None:
                of_hidden[chunk.tokens] = (gradient @ projection.weight()).to(of_hidden.dtype)
            if of_weight is not None and of_weight.dtype == gradient.dtype:
                of_weight.addmm_(gradient.T, projection.hidden[chunk.tokens])
            elif of_weight is not None:
                of_weight += gradient.T @ projection.hidden[chunk.tokens]
            if of_bias is not None:
                of_bias += gradient.sum(0, dtype=of_bias.dtype)

    def take(self, factor: Tensor | None = None) -> list[Tensor | None]:
        """Returns the three sums, times the factor. It does that in place, so it is called only once."""
        for each in self._sums:
            if each is not None and factor is not None:
                each *= factor.to(each.device)
        return self._sums


def begin_backward(context: Context[T]) -> T:
    """Returns what forward has saved. Like a saved tensor, that is freed unless the graph is kept."""
    if torch.is_grad_enabled():
        raise DoubleBackwardError(DIFFERENTIATES_TWICE)
    saved = context.saved
    if saved is None:
        raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        context.saved = None
    return saved


class Project(torch.autograd.Function):
    """The linear layer in autograd's graph. Its forward computes nothing."""

    @staticmethod
    def forward(
        context: Context[tuple[Projection, torch.Size]],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        projection: Projection,
    ) -> Tensor:
        context.saved = projection, hidden.shape
        context.set_materialize_grads(False)
        recipe = Recipe(projection.rows, projection.chunk_size, (projection,))
        return Deferred.of(recipe, (*hidden.shape[:-1], len(weight)), projection.dtype, hidden.device)

    @staticmethod
    def backward(
        context: Context[tuple[Projection, torch.Size]], gradient: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        projection, shape = begin_backward(context)
        if gradient is None:
            return None, None, None, None
        of_hidden, of_weight, of_bias = _gradients(projection, gradient)
        if of_hidden is not None:
            of_hidden = of_hidden.view(shape)
        return of_hidden, of_weight, of_bias, None


def _gradients(projection: Projection, gradient: Tensor) -> list[Tensor | None]:
    """Takes the products that the loss has made ahead, or else makes them chunk by chunk."""
    if isinstance(gradient, Deferred) and not gradient.is_computed:
        recipe = gradient.recipe()
    else:
        matrix = gradient.reshape(-1, gradient.shape[-1])
        recipe = Recipe(lambda chunk: matrix[chunk.tokens], projection.chunk_size)
    if recipe.multiple and projection in recipe.multiple.products:
        made = recipe.multiple.products.pop(projection)
        return made.take(recipe.multiple.factor)
    sums = Gradients(projection)
    for chunk in chunks(len(projection.hidden), projection.chunk_size, gradient.device):
        sums.add(chunk, recipe.rows(chunk))
    return sums.take()
