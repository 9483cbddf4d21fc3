"""What fills the device: for the size of a remedy, and for the error when none is enough."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from keepstep._containers.batches import tensors
from keepstep._engines import Engine
from keepstep._heap import held_tensors
from keepstep._remedies import host_memory
from keepstep._report import in_units, listing
from keepstep._step.host import Host
from keepstep._step.window import Window
from keepstep._tensors import local

_REQUEST = re.compile(r"[Tt]ried to allocate ([\d.]+) (bytes|KiB|MiB|GiB)")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
# Less growth than both of these is the ordinary coming and going of small tensors.
_GROWTH_BYTES = 2**16
_GROWTH_SHARE = 0.05


def requested_bytes(error: BaseException | None) -> int:
    """Returns the size of the allocation that has failed, or 0 if the error does not tell."""
    match = _REQUEST.search(str(error))
    if match is None:
        return 0
    return int(float(match[1]) * _UNITS[match[2]])


def capacity(device: torch.device) -> int:
    """Returns the most that torch can allocate there, or 0 where no allocator tells."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + torch.cuda.memory_reserved(device), allowed))


def _is_dense_on(tensor: Tensor, device: torch.device) -> bool:
    """Tells whether the tensor has an ordinary storage there, which a lazy or a wrapper one has not."""
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not is_ordinary or torch.nn.parameter.is_lazy(tensor) or not torch._C._has_storage(tensor):
        return False
    is_any = device.type == "cpu" or device.index is None
    return tensor.device.type == device.type and (is_any or device.index == tensor.device.index)


def storages_of(found: Iterable[Tensor], device: torch.device) -> dict[int, torch.UntypedStorage]:
    """Returns their storages on the device, each once, by its id."""
    with torch._C.DisableTorchFunctionSubclass():
        storages = [each.untyped_storage() for each in map(local, found) if _is_dense_on(each, device)]
    return {id(each): each for each in storages if each.nbytes()}


def optimizer_state(host: Host, engine: Engine) -> Iterator[Tensor]:
    """Yields the tensors in the state of the optimizers that really step, which may be an engine's."""
    for optimizer in engine.inner_optimizers(host.optimizers()):
        for state in optimizer.state.values():
            yield from (each for _, each in tensors(state))


class Usage(NamedTuple):
    """The bytes on this rank's device. A storage counts once, under the first kind that it belongs to."""

    total: int
    # The buffers count as weights, and an engine's master weights as the optimizer's.
    weights: int
    gradients: int
    optimizer: int
    batch: int

    @property
    def other(self) -> int:
        return max(0, self.total - self.weights - self.gradients - self.optimizer - self.batch)


def measure(host: Host, window: Window, batch: object) -> Usage:
    """It does not sync the device. With no allocator to ask, it looks at every object, which is slow."""
    device = window.saver.device
    engine = window.engine
    optimizers = engine.inner_optimizers(host.optimizers())
    master = [
        each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]
    ]
    kinds = [
        [*window.saver.weights.find().values(), *host.model.buffers()],
        engine.gradients(window.parameters()),
        [*optimizer_state(host, engine), *master],
        [each for _, each in tensors(batch)],
    ]
    counted: dict[int, torch.UntypedStorage] = {}
    sizes = []
    for kind in kinds:
        storages = storages_of(kind, device)
        sizes.append(sum(each.nbytes() for key, each in storages.items() if key not in counted))
        counted |= storages
    if device.type == "cuda":
        total = torch.cuda.memory_allocated(device)
    else:
        counted |= storages_of(held_tensors(), device)
        total = sum(each.nbytes() for each in counted.values())
    return Usage(total, *sizes)


def shapes_of(batch: object) -> str:
    shapes = [f"{path} {tuple(each.shape)}" for path, each in tensors(batch)]
    if not shapes:
        return "no tensors"
    return listing(shapes, 4)


def account(at_failure: Usage, afterwards: Usage, device: torch.device) -> str:
    """Says what has filled the device. `afterwards` was measured when the failed attempt had been freed."""
    activations = in_units(max(0, at_failure.other - afterwards.other))
    if device.type != "cuda":  # Python does not see all that autograd has saved.
        activations = f"at least {activations}"
    return (
        f"weights {in_units(at_failure.weights)}, gradients {in_units(at_failure.gradients)}, "
        f"optimizer state {in_units(at_failure.optimizer)}, activations {activations}, "
        f"other tensors {in_units(afterwards.other + afterwards.batch)}"
    )


class Level(NamedTuple):
    """How many bytes were held between two steps, besides the model, the optimizer and the batch."""

    step: int
    held: int


def level(host: Host, window: Window, batch: object) -> Level:
    """It costs little. With no allocator to ask, it takes the memory of the whole process."""
    if window.saver.device.type == "cuda":
        return Level(host.step_count(), measure(host, window, batch).other)
    return Level(host.step_count(), host_memory.own_bytes())


def growth(early: Level, now: Level, total: int, model: torch.nn.Module, device: torch.device) -> str:
    """Describes a leak, if what is held has grown by a good share of the `total` of all tensors."""
    grown = now.held - early.held
    least = max(_GROWTH_BYTES, _GROWTH_SHARE * total)
    if now.step <= early.step or grown < least:
        return ""
    group = _largest_group(model, device)
    size = _total_bytes(group)
    # A process also grows for other reasons, so there the tensors themselves must be found.
    if device.type != "cuda" and not (len(group) > 2 and least <= size < 4 * grown):
        return ""
    told = (
        f"What is held from step to step has grown, from {in_units(early.held)} at step {early.step} to "
        f"{in_units(now.held)} at step {now.step}."
    )
    if len(group) > 2 and (2 * size > grown or device.type != "cuda"):
        told += f" {len(group)} tensors of shapes such as {group[-1].shape} hold {in_units(size)}."
    return f"{told} Look for code that keeps the tensors of earlier steps, such as a list of outputs."


class _HeldTensor(NamedTuple):
    shape: tuple[int, ...]
    nbytes: int


def _total_bytes(group: list[_HeldTensor]) -> int:
    return sum(each.nbytes for each in group)


def _largest_group(model: torch.nn.Module, device: torch.device) -> list[_HeldTensor]:
    """Groups all tensors by their last dimension, which the outputs of batches of any length share."""
    # Gradients and the optimizer's moments have these shapes too.
    of_weights = {tuple(each.shape) for each in model.parameters()}
    groups: dict[tuple[int, ...], dict[int, _HeldTensor]] = defaultdict(dict)
    for tensor in held_tensors():
        for key, storage in storages_of([tensor], device).items():
            with torch._C.DisableTorchFunctionSubclass():
                shape = tuple(tensor.shape)
            if shape not in of_weights:
                groups[(len(shape), *shape[-1:])][key] = _HeldTensor(shape, storage.nbytes())
    return max((list(each.values()) for each in groups.values()), key=_total_bytes, default=[])
