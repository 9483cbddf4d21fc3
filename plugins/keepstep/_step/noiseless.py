"""Takes the noise out of a probe, so that a row gives the same loss in any company and at any position."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

Keywords = dict[str, object]

_HALF = (torch.bfloat16, torch.float16)
# A loop that draws until it likes the result would never end, since each draw gives the same.
_MOST_DRAWS = 100_000


class Precision(TorchDispatchMode):
    """Notes what the step computes in."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # The rounding of the coarsest type, if that is coarser than float32.
        self.rounding = 0.0

    def __torch_dispatch__(
        self, operator: OpOverload, types: object, args: Sequence[object] = (), kwargs: Keywords | None = None
    ) -> object:
        result = operator(*args, **kwargs or {})
        first = result
        if isinstance(result, tuple) and result:
            first = result[0]
        if isinstance(first, Tensor) and first.dtype in _HALF:
            self.rounding = max(self.rounding, torch.finfo(first.dtype).eps)
        return result


class Noiseless(Precision):
    """Dropout keeps everything, and other noise is a constant. A single number is drawn as ever."""

    def __init__(self) -> None:
        super().__init__()
        self.draws = 0
        self.has_drawn_on_host = False
        # Whether an operator has drawn noise for which no constant is known.
        self.has_noise_left = False

    def __torch_dispatch__(
        self, operator: OpOverload, types: object, args: Sequence[object] = (), kwargs: Keywords | None = None
    ) -> object:
        is_flash = "flash" in str(getattr(operator, "namespace", ""))
        if not (is_flash or torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())):
            return super().__torch_dispatch__(operator, types, args, kwargs)
        if kwargs is None:
            kwargs = {}
        rates = {"dropout_p", "dropout"}
        if "dropout" in operator._opname:
            rates.add("p")
        given = _arguments_of(operator, args, kwargs)
        rates &= given.keys()
        if not rates:
            return self._draw(operator, args, kwargs, given)

        if any(given[name] for name in rates):
            self.draws += 1
            self.has_drawn_on_host |= getattr(args[0], "is_cpu", False)
        positional = dict(zip(given, args, strict=False))
        return operator(*_with_zeros(positional, rates).values(), **_with_zeros(kwargs, rates))

    def _draw(
        self, operator: OpOverload, args: Sequence[object], kwargs: Keywords, given: Keywords
    ) -> object:
        """Runs a random operator, and replaces what it has drawn for several rows."""
        host_state = torch.get_rng_state()
        own = [(each, each.get_state()) for each in given.values() if isinstance(each, torch.Generator)]
        result = operator(*args, **kwargs)
        if not isinstance(result, Tensor) or torch.Tag.nondeterministic_seeded not in operator.tags:
            return result
        if own:
            self.draws += 1
        for generator, state in own:
            generator.set_state(state)
        if not result.ndim:
            return result

        self.draws += 1
        self.has_drawn_on_host |= result.is_cpu
        if self.draws > _MOST_DRAWS:
            raise RuntimeError("The step draws random numbers until it likes them.")
        # The single numbers that follow must not depend on the number of rows.
        torch.set_rng_state(host_state)
        kind = operator._opname.removesuffix("_")
        # A permutation may pair rows up, and the identity would hide that.
        if kind == "randperm":
            return result.copy_(torch.arange(len(result)).roll(1))
        value = _constant(kind.removesuffix("_like"), given)
        if value is None:
            self.has_noise_left = True
            return result
        return result.copy_(torch.as_tensor(value))


def _arguments_of(operator: OpOverload, args: Sequence[object], kwargs: Keywords) -> Keywords:
    """Returns all of a call's arguments by name, with the defaults, in the order of the schema."""
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def _with_zeros(arguments: Keywords, names: set[str]) -> Keywords:
    return arguments | dict.fromkeys(names & arguments.keys(), 0.0)


def _constant(kind: str, given: dict[str, Any]) -> object:
    """Returns a value that the operator might have drawn. None leaves its noise, which may fail a check."""
    low = given.get("low", given.get("from", 0))
    high = given.get("high", given.get("to", 1))
    if kind in ("bernoulli", "exponential"):
        return 1
    if kind in ("rand", "uniform"):
        return low + 0.4 * (high - low)
    if kind in ("randn", "normal"):
        return given.get("mean", 0) + 0.5 * given.get("std", 1)
    if kind in ("randint", "random") and high:
        return (low + high) // 2
    return None
