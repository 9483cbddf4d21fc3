"""Takes the noise out of a probe, so that a row gives the same loss in any company and at any position."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_HALF = (torch.bfloat16, torch.float16)
_REDUCTION = re.compile(r"mean|sum|loss|entropy")
_MOST_DRAWS = 100_000  # a loop that draws until it likes the result would never end


class Noiseless(TorchDispatchMode):
    """Dropout keeps everything, and other noise is a constant. A single number is drawn as ever."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rounding = 0.0  # of the coarsest type that was computed in, if that is below float32
        self.draws = self.reductions = 0  # the latter to a number or a vector of floats
        self.has_drawn_on_host = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()) or "flash" in str(
            getattr(operator, "namespace", "")
        ):
            return self._draw(operator, args, kwargs)
        result = operator(*args, **kwargs)
        if not (isinstance(result, tuple) and result and isinstance(first := result[0], Tensor)):
            first = result
        if isinstance(first, Tensor) and first.ndim < 2 and first.is_floating_point():
            self.reductions += bool(_REDUCTION.search(operator.__name__))
        if isinstance(first, Tensor) and first.dtype in _HALF:
            self.rounding = max(self.rounding, torch.finfo(first.dtype).eps)
            if not first.ndim and not any(each.alias_info for each in operator._schema.returns):
                # A loss in half precision has too few digits to tell one weighting from another.
                return operator(*(_widened(each) for each in args), **kwargs)
        return result

    def _draw(self, operator: Any, args: Any, kwargs: Any) -> Any:
        names, kind = [each.name for each in operator._schema.arguments], operator._opname.removesuffix("_")
        given = {each.name: each.default_value for each in operator._schema.arguments}
        given |= dict(zip(names, args, strict=False)) | kwargs
        rates = {"dropout_p", "dropout", *(["p"] if "dropout" in kind else [])} & set(names)
        if rates:
            self.draws += (drops := any(given[name] for name in rates))
            self.has_drawn_on_host |= drops and args[0].is_cpu
            args = [0.0 if name in rates else value for name, value in zip(names, args, strict=False)]
            return operator(*args, **{name: 0.0 if name in rates else v for name, v in kwargs.items()})
        host = torch.get_rng_state()
        own = [(each, each.get_state()) for each in given.values() if isinstance(each, torch.Generator)]
        result = operator(*args, **kwargs)
        if not isinstance(result, Tensor) or torch.Tag.nondeterministic_seeded not in operator.tags:
            return result
        self.draws += bool(own)
        for generator, state in own:
            generator.set_state(state)
        if not result.ndim:
            return result
        self.draws, self.has_drawn_on_host = self.draws + 1, self.has_drawn_on_host or result.is_cpu
        if self.draws > _MOST_DRAWS:
            raise RuntimeError("The step draws random numbers until it likes them.")
        torch.set_rng_state(host)  # the single numbers that follow must not depend on the number of rows
        if kind == "randperm":  # it may pair rows up, and the identity would hide that
            return result.copy_(torch.arange(len(result)).roll(1))
        value = _constant(kind.removesuffix("_like"), given)
        return result if value is None else result.copy_(torch.as_tensor(value))


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALF else value


def _constant(kind: str, given: dict[str, Any]) -> Any:
    """A value that the operator might have drawn. None leaves its noise, which then fails the proof."""
    low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to", 1))
    if kind in ("bernoulli", "exponential"):
        return 1
    if kind in ("rand", "uniform"):
        return low + 0.4 * (high - low)
    if kind in ("randn", "normal"):
        return given.get("mean", 0) + 0.5 * given.get("std", 1)
    return (low + high) // 2 if kind in ("randint", "random") and high else None
