"""Reads the form of a loss from its autograd graph.

A proof holds only for the form that it has seen. And it compares values, so it misses a term that is tiny
or flat just now, or that has a gradient and no value.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

_DEPTH = 4  # down to which a node's distance from the loss is a trait
_PLACES = 8  # of the scalars that are told apart
_LINEAR = re.compile(
    "(Add|Sub|Rsub|Neg|Sum|Mean|View|UnsafeView|Reshape.*|Squeeze|Unsqueeze|Expand|Select|Slice|Stack|Cat|"
    "Unbind|ToCopy|Clone|Alias|torch::autograd::Copy)Backward|torch::autograd::CopySlices"
)
_REDUCTION = re.compile(r"(Mean|Sum|Nansum|.*Loss.*|BinaryCrossEntropy.*)Backward")


class Graph:
    """`traits` has the kinds of edges, so it does not depend on the number of rows or of layers."""

    def __init__(self, loss: Tensor, samples: int, share: float) -> None:
        self.samples, self.share, self.traits = samples, share, set[object]()
        self.hides_a_loss = False
        self.statistics = 0  # sums over the first dimension that reach the loss in a way that is not linear
        # The scalar factors and divisors on the way to the loss, each with its node's name.
        self._scalars: list[tuple[str, Any]] = []
        stack, seen = [(node, 0, 0, True) for node in _past_sink(loss.grad_fn, loss.output_nr)], set()
        while stack:
            node, depth, outer, is_linear = stack.pop()
            self._visit(node, depth, ndim := max(outer, _ndim(node)) if outer < 2 else outer)
            self.statistics += not is_linear and _sums_rows(node)
            is_linear = is_linear and _is_linear(node)
            for child in (each for edge in node.next_functions for each in _past_sink(*edge)):
                if (child, is_linear) not in seen:
                    seen.add((child, is_linear))
                    stack.append((child, min(depth + 1, _DEPTH), ndim, is_linear))

    def _visit(self, node: Any, depth: int, ndim: int) -> None:
        """`ndim` is the highest on the way from the loss to this node."""
        name, inputs = _name(node), [(child, i) for child, i in node.next_functions if child is not None]
        self.traits.update((name, _name(child), depth) for child, _ in inputs)
        if _is_custom(node) and all(each.shape for each in node._input_metadata):
            scalars = [child for child, i in inputs if not child._input_metadata[i].shape]
            is_wrapper = name.startswith(("Compiled", "Checkpoint"))
            self.hides_a_loss |= not is_wrapper and any(not hasattr(child, "variable") for child in scalars)
        if ndim == 0 and name.startswith("NllLoss"):
            self._scalars += [(name, value) for value in _saved(node, "total_weight")]
        elif ndim == 0 and _REDUCTION.match(name) and not name.startswith("Sum"):
            self._scalars += [(name, math.prod(child._input_metadata[i].shape)) for child, i in inputs[:1]]
        if ndim < 2 and name.startswith(("MulBackward", "DivBackward")) and len(inputs) == 1:
            self._scalars += [(name[:3] + "Rows" * ndim, value) for value in _constant(node)]

    def rounding(self) -> float:
        """Of its scalars. A count may have been summed in half precision, or had an epsilon added."""
        is_half = any(isinstance(value, Tensor) and value.element_size() == 2 for _, value in self._scalars)
        return 1e-2 if is_half else 1e-4

    def numbers(self) -> list[tuple[str, float]]:
        """Syncs the device."""
        found: list[tuple[str, Any]] = [
            (n, v.tolist() if isinstance(v, Tensor) else v) for n, v in self._scalars
        ]
        return [(name, float(value)) for name, value in found]


def examined(graphs: Sequence[Graph], loops_over_samples: bool) -> tuple[set[object], str]:
    """The traits of the graphs of one batch's parts, and any reason why they do not add up to the batch."""
    traits, numbers = set().union(*(graph.traits for graph in graphs)), [graph.numbers() for graph in graphs]
    for own in numbers:  # a factor of zero hides a term
        factors = enumerate([abs(value) for name, value in own if name.startswith("Mul")][:_PLACES])
        traits |= {("factor", i, math.floor(math.log10(x)) if 0 < x < math.inf else None) for i, x in factors}
    is_aligned, irregular = len({tuple(name for name, _ in own) for own in numbers}) == 1, 0
    for place, column in enumerate(zip(*numbers, strict=True) if is_aligned else ()):
        # Each is constant, or goes with the parts' shares, or with their inverse.
        scaled = [[v * g.share**n for (_, v), g in zip(column, graphs, strict=True)] for n in (0, 1, -1)]
        powers = [n for n, values in enumerate(scaled) if _is_constant(values, graphs[0].rounding())]
        traits |= {("scalar", column[0][0], min(place, _PLACES), *powers)} if len(powers) < 2 else set()
        irregular += not powers and column[0][0] in ("Mul", "Div")
    if any(graph.hides_a_loss for graph in graphs):
        return traits, "a custom autograd Function adds a loss that the step does not return"
    # A loop over the samples has such nodes for each of them, and the proof's values must judge those.
    found = [(count, graph.samples) for graph in graphs for count in (graph.statistics, irregular)]
    if any(count % samples if loops_over_samples else count for count, samples in found):
        return traits, "a term of the loss depends on a statistic of the whole batch"
    return traits | (set() if is_aligned else {"uneven"}), ""


def _past_sink(node: Any, output: int) -> list[Any]:
    """DDP may pass all of a model's outputs through one node. Only those of the shape in use can be meant."""
    if node is None or "DDPSink" not in node.name():
        return [] if node is None else [node]
    shape = node._input_metadata[output].shape
    return [child for child, i in node.next_functions if child and child._input_metadata[i].shape == shape]


def _is_constant(values: list[float], tolerance: float) -> bool:
    return all(math.isclose(value, values[0], rel_tol=tolerance) for value in values)


def _is_custom(node: Any) -> bool:
    return isinstance(node, BackwardCFunction)


def _is_linear(node: Any) -> bool:
    """An engine's own Functions pass gradients on as they are."""
    if not (name := node.name()).startswith(("MulBackward", "DivBackward")):
        return _is_custom(node) or bool(_LINEAR.match(name))
    shapes = [child._input_metadata[i].shape for child, i in node.next_functions if child is not None]
    if len(node.next_functions) == 1 or len(shapes) == 2:
        return len(shapes) == 1 or any(math.prod(shape) == 1 for shape in shapes)
    return _ndim(node) == 0 or (_ndim(node) == 1 and any(True for _ in _constant(node)))


def _sums_rows(node: Any) -> bool:
    if not _REDUCTION.match(node.name()):
        return False
    shape = node._input_metadata[0].shape
    return not shape or (len(shape) == 1 and 0 in getattr(node, "_saved_dim", ()))


def _name(node: Any) -> str:
    """A compiled graph is one node, and another graph has another number."""
    return f"{node.name()}{getattr(getattr(node, '_forward_cls', None), '_aot_id', '')}"


def _ndim(node: Any) -> int:
    return max(
        (len(each.shape) if math.prod(each.shape) > 1 else 0 for each in node._input_metadata), default=0
    )


def _constant(node: Any) -> Iterator[Any]:
    return _saved(node, "self" if node.next_functions[0][0] is None else "other")


def _saved(node: Any, name: str) -> Iterator[Any]:
    """The value if it is one number. Its raw form is preferred, as unpacking may recompute a whole block."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    value = raw.data if raw is not None and hasattr(raw, "data") else getattr(node, f"_saved_{name}", None)
    if isinstance(value, int | float) or (
        isinstance(value, Tensor) and not (value.ndim or value.is_complex())
    ):
        yield value
