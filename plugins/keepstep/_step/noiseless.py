"""Takes the noise out of a probe, so that a row gives the same loss in any company and at any position."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_HALF = (torch.bfloat16, torch.float16)
_MOST_DRAWS = 100_000  # a loop that draws until it likes the result would never end


def _first_of(result: Any) -> Any:
    return result[0] if isinstance(result, tuple) and result else result


class Precision(TorchDispatchMode):
    """Notes what the step computes in."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rounding = 0.0  # of the coarsest type, if that is below float32

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        first = _first_of(result)
        if isinstance(first, Tensor) and first.dtype in _HALF:
            self.rounding = max(self.rounding, torch.finfo(first.dtype).eps)
        return result


class Noiseless(Precision):
    """Dropout keeps everything, and other noise is a constant. A single number is drawn as ever."""

    def __init__(self) -> None:
        super().__init__()
        self.draws = 0
        self.has_drawn_on_host = False
        self.has_noise_left = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_flash = "flash" in str(getattr(operator, "namespace", ""))
        if is_flash or torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()):
            return self._draw(operator, args, kwargs or {})
        return super().__torch_dispatch__(operator, types, args, kwargs)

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
        self.has_noise_left |= value is None
        return result if value is None else result.copy_(torch.as_tensor(value))


def _constant(kind: str, given: dict[str, Any]) -> Any:
    """A value that the operator might have drawn. None leaves its noise, which may then fail a check."""
    low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to", 1))
    if kind in ("bernoulli", "exponential"):
        return 1
    if kind in ("rand", "uniform"):
        return low + 0.4 * (high - low)
    if kind in ("randn", "normal"):
        return given.get("mean", 0) + 0.5 * given.get("std", 1)
    return (low + high) // 2 if kind in ("randint", "random") and high else None
