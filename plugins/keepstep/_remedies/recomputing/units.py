"""Which parts of a model are worth recomputing as a whole: its blocks."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import jit, nn

from keepstep._engines import FSDP1
from keepstep._step.state.model.modules import is_metric
from keepstep._tree import children, join, unwrapped

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# From so many blocks of a kind on, a block is small enough whatever it holds.
_MANY = 6


class Unit(NamedTuple):
    """A module, or a run of layers, that is recomputed as a whole. Messages call it a block."""

    name: str
    module: nn.Module
    # If this is set, the module is a Sequential, and the unit is only these layers of it.
    layers: range | None = None
    # Whether it is one of several like blocks, which hold most activations.
    is_repeated: bool = False


def find_units(model: nn.Module) -> list[Unit]:
    """Returns them in the order of definition, the frozen last. It is early units that lower the peak."""
    units = {(unit.module, unit.layers): unit for unit in _inside(unwrapped(model), "", len(_leaves(model)))}
    return sorted(units.values(), key=lambda unit: _is_frozen(unit.module))


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _leaves(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if not each._modules]


def _kinds(module: nn.Module) -> Counter[type]:
    """Counts the blocks of each class that a container holds."""
    if not isinstance(module, _CONTAINERS):
        return Counter()
    blocks = [unwrapped(child) for _, child in children(module)]
    return Counter(type(block) for block in blocks if block._modules)


def _is_layer(module: nn.Module) -> bool:
    """One of torch's own layers keeps little but its input, so recomputing it alone saves nothing."""
    return not module._modules and type(module).__module__.startswith("torch.")


def _has_layers(module: nn.Module) -> bool:
    """A loss has none. It often calls the model, so recomputing it would repeat that with nothing freed."""
    leaves = [each for each in _leaves(module) if each is not module]
    return any(type(each).__module__ != nn.modules.loss.__name__ for each in leaves)


def _inside(module: nn.Module, path: str, total: int) -> Iterator[Unit]:
    """Yields the units among a module's children. `total` is the number of leaves in the whole model."""
    kinds = _kinds(module)
    named = children(module)
    are_layers = [_is_layer(unwrapped(child)) for _, child in named]
    for is_layer, indices in itertools.groupby(range(len(named)), are_layers.__getitem__):
        if is_layer:
            if type(module).forward is nn.Sequential.forward:
                yield from _runs(module, path, list(indices))
            continue
        for index in indices:
            name, child = named[index]
            if isinstance(module, _CONTAINERS) or _has_layers(unwrapped(child)):
                yield from _units_of(child, join(path, name), kinds[type(unwrapped(child))], total)


def _units_of(module: nn.Module, path: str, of_its_kind: int, total: int) -> Iterator[Unit]:
    """Yields the module itself, or the units inside it if it is too large or is never called."""
    bare = unwrapped(module)
    if isinstance(bare, jit.ScriptModule) or is_metric(bare):
        return
    has_blocks = any(count > 1 for inner in bare.modules() for count in _kinds(inner).values())
    is_large = of_its_kind < 2 and 3 * len(_leaves(bare)) > total
    is_callable = type(bare).forward is not nn.Module.forward
    if not is_callable or is_large or (has_blocks and of_its_kind < _MANY):
        inner = list(_inside(bare, path, total))
        if inner or not is_callable:
            yield from inner
            return
    # The unit must run inside the engine's hooks, which have gathered its weights.
    while FSDP1.is_unit(module):
        module = module.module  # type: ignore[assignment]
    yield Unit(path, module, is_repeated=of_its_kind > 1)


def _runs(sequential: nn.Module, path: str, indices: list[int]) -> Iterator[Unit]:
    """Runs of about the square root of the depth keep the fewest activations."""
    length = max(4, math.isqrt(2 * len(indices)))
    layers = [layer for _, layer in children(sequential)]
    starts = [indices[0]]
    for index in indices:
        # A run must not begin with a layer that overwrites its input, which is all that the run keeps.
        if index - starts[-1] >= length and not getattr(layers[index], "inplace", False):
            starts.append(index)
    for start, stop in itertools.pairwise([*starts, indices[-1] + 1]):
        if stop - start > 2:
            yield Unit(f"{path}[{start}:{stop}]", sequential, range(start, stop))
