"""Logits that are computed only when they are needed, and then a chunk of tokens at a time.

To autograd, to the engines and to the user they are an ordinary tensor. A view that keeps each token's row
together, a cast and a pointwise operator give deferred logits again, and so do the gradients of those. Any
other operator computes the whole tensor first, so that every program gets the right values.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from keepstep._remedies.head.projection import Gradients, Projection

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten._to_copy.default)
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar)
_SCATTERS = (aten.slice_backward.default, aten.select_backward.default)
# These methods read a tensor's memory without any operator.
_DIRECT = {
    *("data_ptr", "numpy", "tolist", "__array__", "__dlpack__"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__"),
}


@dataclass
class Chunk:
    """Some tokens, whose logits are computed together."""

    # These are their indices, with all dimensions but the last flattened.
    tokens: Tensor
    # Each projection leaves its product here, so that none is made twice.
    projected: dict[object, Tensor] = field(default_factory=dict)


# It gives a matrix with a row for each token, to which the caller must not write.
Rows = Callable[[Chunk], Tensor]


def chunks(tokens: int, size: int, device: torch.device) -> Iterator[Chunk]:
    for start in range(0, tokens, size):
        yield Chunk(torch.arange(start, min(start + size, tokens), device=device))


class Multiple(NamedTuple):
    """A multiple of a gradient whose products with the head's weights were made along with the loss."""

    products: dict["Projection", "Gradients"]
    factor: Tensor


class Recipe(NamedTuple):
    """How to compute the values. It never changes, so a later write spoils nothing derived from it."""

    rows: Rows
    chunk_size: int
    # These two only save time: the projections of which it is a weighted sum, and the gradient that it is.
    projections: tuple["Projection", ...] = ()
    multiple: Multiple | None = None


@dataclass
class _Memory:
    """What a tensor shares with its views."""

    recipe: Recipe
    shape: torch.Size
    # It is None until they have been computed whole.
    values: Tensor | None = None


class Deferred(Tensor):
    """A tensor that holds a recipe for its values in place of them."""

    _memory: _Memory
    # A tensor on the meta device, with this view's shape and strides.
    _layout: Tensor
    # Each is called in place of a function of torch's, such as a loss. It returns NotImplemented to decline.
    handlers: dict[str, Callable[..., object]] = {}  # noqa: RUF012

    @staticmethod
    def __new__(cls: type["Deferred"], memory: _Memory, layout: Tensor, device: torch.device) -> "Deferred":
        self: Deferred = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
        )
        self._memory = memory
        self._layout = layout
        return self

    @classmethod
    def of(cls, recipe: Recipe, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Deferred":
        layout = torch.empty(tuple(shape), dtype=dtype, device="meta")
        return cls(_Memory(recipe, layout.shape), layout, device)

    @property
    def is_computed(self) -> bool:
        return self._memory.values is not None

    @property
    def tokens(self) -> int:
        return self._layout.shape[:-1].numel()

    def recipe(self) -> Recipe:
        """Returns the recipe of this view, whose tokens may be a selection of those in its memory."""
        recipe = self._memory.recipe
        layout = self._layout
        if layout.is_contiguous() and layout.numel() == self._memory.shape.numel():
            return recipe
        width = layout.shape[-1]
        every = torch.arange(self._memory.shape[:-1].numel(), device=self.device)
        strides = [stride // width for stride in layout.stride()[:-1]]
        own = every.as_strided(layout.shape[:-1], strides, layout.storage_offset() // width).flatten()
        return Recipe(lambda chunk: recipe.rows(Chunk(own[chunk.tokens])), recipe.chunk_size)

    def whole(self) -> Tensor:
        """Computes the values, outside autograd. From then on this tensor and its views stand for them."""
        memory = self._memory
        if memory.values is None:
            # An inference tensor could not be written to after the evaluation that has read it.
            with torch.inference_mode(self._layout.is_inference()), torch.no_grad():
                values = torch.empty(memory.shape, dtype=self.dtype, device=self.device)
                rows = values.view(-1, memory.shape[-1])
                for chunk in chunks(len(rows), memory.recipe.chunk_size, self.device):
                    rows[chunk.tokens] = memory.recipe.rows(chunk)
            memory.values = values
        layout = self._layout
        return memory.values.as_strided(layout.shape, layout.stride(), layout.storage_offset())

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
        name = getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name in _DIRECT:
                return function(args[0].whole(), *args[1:], **kwargs)
            if name in cls.handlers and function is getattr(torch.nn.functional, name):
                result = cls.handlers[name](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
        # In inference mode, operators such as `to` and `reshape` arrive before they are taken apart.
        result = operator.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        deferred = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Deferred)]
        if not any(each.is_computed for each in deferred):
            result = _without_computing(operator, args, kwargs, deferred)
            if result is not None:
                return result
        computed_args, computed_kwargs = tree_map_only(Deferred, Deferred.whole, (args, kwargs))
        result = operator(*computed_args, **computed_kwargs)
        if operator._schema.is_mutable and result is computed_args[0]:
            return args[0]
        return result


def _without_computing(
    operator: OpOverload, args: Any, kwargs: dict[str, Any], deferred: list[Deferred]
) -> Tensor | None:
    """Returns None if the operator needs the whole tensor."""
    if operator.is_view or operator is aten._unsafe_view.default:
        return _view(operator, args, kwargs)
    if operator in _COPIES:
        return _copy(args[0], kwargs)
    if operator in _SCATTERS:
        return _scattered(operator, *args)
    if operator is aten.argmax.default:
        return _argmax(*args, **kwargs)
    is_pure = not operator._schema.is_mutable and torch.Tag.nondeterministic_seeded not in operator.tags
    if torch.Tag.pointwise in operator.tags and is_pure:
        return _pointwise(operator, args, kwargs, deferred)
    return None


def _view(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Defers a view that keeps each token's row whole."""
    source = args[0]
    if len(tree_leaves((args, kwargs))) > 1 and any(isinstance(each, Tensor) for each in args[1:]):
        return None
    with torch.inference_mode(source._layout.is_inference()):
        layout = operator(source._layout, *args[1:], **kwargs)
        if not isinstance(layout, Tensor) or layout.dtype != source.dtype or not layout.numel():
            return None
        width = source.shape[-1]
        if layout.shape[-1:] != (width,) or layout.stride(-1) != 1:
            return None
        if any(step % width for step in (layout.storage_offset(), *layout.stride()[:-1])):
            return None
        return Deferred(source._memory, layout, source.device)


def _copy(source: Deferred, kwargs: dict[str, Any]) -> Tensor | None:
    """Defers a copy or a cast that stays on the device."""
    if (kwargs.get("device") or source.device) != source.device or kwargs.get("pin_memory"):
        return None
    dtype = kwargs.get("dtype") or source.dtype
    recipe = source.recipe()
    cast = recipe._replace(rows=lambda chunk: recipe.rows(chunk).to(dtype))
    return Deferred.of(cast, source.shape, dtype, source.device)


def _scattered(
    operator: OpOverload, source: Deferred, shape: list[int], dim: int, *place: int
) -> Tensor | None:
    """Defers the gradient of a selection of tokens, which is zero for all others."""
    recipe = source.recipe()
    if source.shape == tuple(shape):
        return Deferred.of(recipe, shape, source.dtype, source.device)
    dim %= len(shape)
    if dim == len(shape) - 1:
        return None
    numbers = torch.arange(1, source.tokens + 1, device=source.device).view(source.shape[:-1])
    origins = operator(numbers, shape[:-1], dim, *place).flatten() - 1

    def rows(chunk: Chunk) -> Tensor:
        own = origins[chunk.tokens]
        return recipe.rows(Chunk(own.clamp(min=0))).masked_fill(own[:, None] < 0, 0)

    return Deferred.of(Recipe(rows, recipe.chunk_size), shape, source.dtype, source.device)


def _argmax(source: Deferred, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    """Computes each token's prediction, one chunk at a time."""
    if dim not in (-1, source.ndim - 1):
        return None
    recipe = source.recipe()
    found = [recipe.rows(each).argmax(1) for each in chunks(source.tokens, recipe.chunk_size, source.device)]
    predictions = torch.cat(found).view(source.shape[:-1])
    if keepdim:
        return predictions.unsqueeze(-1)
    return predictions


def _value_for(chunk: Chunk, operand: object) -> object:
    if isinstance(operand, Recipe):
        return operand.rows(chunk)
    return operand


def _pointwise(
    operator: OpOverload, args: Any, kwargs: dict[str, Any], deferred: list[Deferred]
) -> Tensor | None:
    """Defers an operator whose other operands are deferred alike, or are the same for all tokens."""
    first = deferred[0]
    for each in tree_leaves((args, kwargs)):
        if isinstance(each, Deferred):
            if each.shape != first.shape:
                return None
        elif isinstance(each, Tensor) and (each.ndim > first.ndim or each.shape[:-1].numel() > 1):
            return None

    def kept(operand: object) -> object:
        """Any other operand, such as a bias, is the same for all tokens. Its owner may still change it."""
        if isinstance(operand, Deferred):
            return operand.recipe()
        if isinstance(operand, Tensor):
            return operand.reshape(operand.shape[-1:]).clone()
        return operand

    def stand_in(operand: Tensor) -> Tensor:
        return torch.empty((1,) * min(operand.ndim, 1), dtype=operand.dtype, device="meta")

    sample_args, sample_kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
    sample = operator(*sample_args, **sample_kwargs)
    if not isinstance(sample, Tensor) or any(isinstance(each, Tensor) for each in kwargs.values()):
        return None
    operands = [kept(each) for each in args]
    device_type = first.device.type

    def rows(chunk: Chunk) -> Tensor:
        values = [_value_for(chunk, each) for each in operands]
        with torch.autocast(device_type, enabled=False):
            result: Tensor = operator(*values, **kwargs)
        return result

    recipes = [each for each in operands if isinstance(each, Recipe)]
    recipe = Recipe(rows, recipes[0].chunk_size)
    if operator in _SUMS:
        recipe = recipe._replace(projections=tuple(p for each in recipes for p in each.projections))
    elif operator in _PRODUCTS and args[0] is first and not getattr(args[1], "ndim", 0):
        multiple = recipes[0].multiple
        if multiple:
            multiple = multiple._replace(factor=operator(multiple.factor, operands[1]))
        recipe = recipe._replace(projections=recipes[0].projections, multiple=multiple)
    return Deferred.of(recipe, first.shape, sample.dtype, first.device)
