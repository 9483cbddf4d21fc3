"""Reads the form of a loss from its autograd graph. A proof holds only for the form that it has seen."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

_DEPTH = 4  # down to which a node's distance from the loss is a trait


class Graph:
    """`traits` has the kinds of edges, so it does not depend on the number of rows or of layers."""

    def __init__(self, loss: Tensor) -> None:
        self.traits: set[object] = set()
        self.hides_a_loss = False
        # The scalar factors and divisors on the way to the loss, each with its node's name.
        self._scalars: list[tuple[str, Any]] = []
        stack, seen = [(loss.grad_fn, 0, 0)] if loss.grad_fn else [], set()
        while stack:
            node, depth, outer = stack.pop()
            self._visit(node, depth, ndim := max(outer, _ndim(node)) if outer < 2 else outer)
            for child in (
                child for child, _ in node.next_functions if child is not None and child not in seen
            ):
                seen.add(child)
                stack.append((child, min(depth + 1, _DEPTH), ndim))

    def _visit(self, node: Any, depth: int, ndim: int) -> None:
        """`ndim` is the highest on the way from the loss to this node."""
        name, inputs = _name(node), [(child, i) for child, i in node.next_functions if child is not None]
        is_custom = issubclass(type(node), BackwardCFunction)
        self.traits.update((name, _name(child), depth) for child, _ in inputs)
        if is_custom and all(each.shape for each in node._input_metadata):
            scalars = [child for child, i in inputs if not child._input_metadata[i].shape]
            is_wrapper = name.startswith(("Compiled", "Checkpoint"))
            self.hides_a_loss |= not is_wrapper and any(not hasattr(child, "variable") for child in scalars)
        if ndim == 0 and name.startswith("NllLoss"):
            self._scalars += [(name, value) for value in _saved(node, "total_weight")]
        elif ndim == 0 and not name.startswith("Sum"):
            sizes = [math.prod(child._input_metadata[i].shape) for child, i in inputs[:1]]
            self._scalars += [(name, size) for size in sizes if size > 1 or name.startswith("Mean")]
        if ndim < 2 and name.startswith(("MulBackward", "DivBackward")) and len(inputs) == 1:
            constant = "self" if node.next_functions[0][0] is None else "other"
            self._scalars += [(name[:3] + "Rows" * ndim, value) for value in _saved(node, constant)]

    def numbers(self) -> list[tuple[str, float]]:
        """Syncs the device."""
        return [
            (name, float(value.tolist() if isinstance(value, Tensor) else value))
            for name, value in self._scalars
        ]


def traits_of(graphs: Sequence[Graph], shares: Sequence[float]) -> set[object]:
    """Of the graphs of one batch's parts.

    A term that a factor of zero has hidden shows in the factor's magnitude. A count that the proof has not
    seen to matter shows in a divisor that is neither constant nor in proportion to the parts' shares.
    """
    found, numbers = set().union(*(graph.traits for graph in graphs)), [graph.numbers() for graph in graphs]
    for own in numbers:
        factors = [abs(value) for name, value in own if name.startswith("Mul")]
        found |= {
            ("factor", i, math.floor(math.log10(x)) if 0 < x < math.inf else None)
            for i, x in enumerate(factors[:8])
        }
    if len({tuple(name for name, _ in own) for own in numbers}) > 1:
        return found | {"uneven"}
    for place, column in enumerate(zip(*numbers, strict=True)):
        scaled = (
            [value * share**power for (_, value), share in zip(column, shares, strict=True)]
            for power in (0, 1, -1)
        )
        if not any(
            all(math.isclose(value, values[0], rel_tol=1e-4) for value in values) for values in scaled
        ):
            found.add(("irregular", column[0][0], min(place, 8)))
    return found


def _name(node: Any) -> str:
    """A compiled graph is one node, and another graph has another number."""
    return f"{node.name()}{getattr(getattr(node, '_forward_cls', None), '_aot_id', '')}"


def _ndim(node: Any) -> int:
    return max(
        (len(each.shape) if math.prod(each.shape) > 1 else 0 for each in node._input_metadata), default=0
    )


def _saved(node: Any, name: str) -> Iterator[Any]:
    """The value if it is one number. Its raw form is preferred, as unpacking may recompute a whole block."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    value = raw.data if raw is not None and hasattr(raw, "data") else getattr(node, f"_saved_{name}", None)
    if isinstance(value, int | float) or (
        isinstance(value, Tensor) and not (value.ndim or value.is_complex())
    ):
        yield value
