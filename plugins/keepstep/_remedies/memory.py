"""What fills the device: for the size of a remedy, and for the error when none is enough."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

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
    """The size of the allocation that has failed. 0 if the error does not tell."""
    match = _REQUEST.search(str(error))
    if match is None:
        return 0
    return int(float(match[1]) * _UNITS[match[2]])


def capacity(device: torch.device) -> int:
    """The most that torch can allocate there. 0 where no allocator tells."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free + torch.cuda.memory_reserved(device), allowed))


def _is_dense_on(tensor: Tensor, device: torch.device) -> bool:
    is_ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not is_ordinary or torch.nn.parameter.is_lazy(tensor) or not torch._C._has_storage(tensor):
        return False
    is_any = device.type == "cpu" or device.index is None
    return tensor.device.type == device.type and (is_any or device.index == tensor.device.index)


def storages_of(found: Iterable[Tensor], device: torch.device) -> dict[int, torch.UntypedStorage]:
    """Each once, by its id."""
    with torch._C.DisableTorchFunctionSubclass():
        storages = [each.untyped_storage() for each in map(local, found) if _is_dense_on(each, device)]
    return {id(each): each for each in storages if each.nbytes()}


def optimizer_state(host: Host, engine: Engine) -> Iterator[Tensor]:
    for optimizer in engine.stepping(host.optimizers()):
        for state in optimizer.state.values():
            yield from (each for _, each in tensors(state))


class Usage(NamedTuple):
    """In bytes, on this rank's device."""

    total: int
    weights: int  # with the buffers
    gradients: int
    optimizer: int  # with an engine's master weights
    batch: int

    @property
    def other(self) -> int:
        return max(0, self.total - self.weights - self.gradients - self.optimizer - self.batch)


def measure(host: Host, window: Window, batch: Any) -> Usage:
    """It does not sync the device. With no allocator to ask, it looks at every object, which is slow."""
    device = window.saver.device
    engine = window.engine
    optimizers = engine.stepping(host.optimizers())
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


def shapes_of(batch: Any) -> str:
    return listing([f"{path} {tuple(each.shape)}" for path, each in tensors(batch)], 4) or "no tensors"


def account(at_failure: Usage, afterwards: Usage, device: torch.device) -> str:
    """`afterwards` was measured when the failed attempt had been freed."""
    activations = in_units(max(0, at_failure.other - afterwards.other))
    if device.type != "cuda":  # Python does not see all that autograd has saved.
        activations = f"at least {activations}"
    return (
        f"weights {in_units(at_failure.weights)}, gradients {in_units(at_failure.gradients)}, "
        f"optimizer state {in_units(at_failure.optimizer)}, activations {activations}, "
        f"other tensors {in_units(afterwards.other + afterwards.batch)}"
    )


class Level(NamedTuple):
    step: int
    held: int  # bytes


def level(host: Host, window: Window, batch: Any) -> Level:
    """What is held between two steps, at little cost. With no allocator to ask, it is the whole process's."""
    if window.saver.device.type == "cuda":
        return Level(host.step_count(), measure(host, window, batch).other)
    return Level(host.step_count(), host_memory.own_bytes())


def growth(early: Level, now: Level, total: int, model: torch.nn.Module, device: torch.device) -> str:
    """Empty unless what is held has grown by a good share of the `total` of all tensors."""
    grown = now.held - early.held
    least = max(_GROWTH_BYTES, _GROWTH_SHARE * total)
    if now.step <= early.step or grown < least:
        return ""
    pile = _largest_pile(model, device)
    size = sum(nbytes for _, nbytes in pile)
    # A process also grows for other reasons, so there the tensors themselves must be found.
    if device.type != "cuda" and not (len(pile) > 2 and least <= size < 4 * grown):
        return ""
    told = (
        f"What is held from step to step has grown, from {in_units(early.held)} at step {early.step} to "
        f"{in_units(now.held)} at step {now.step}."
    )
    if len(pile) > 2 and (2 * size > grown or device.type != "cuda"):
        told += f" {len(pile)} tensors of shapes such as {pile[-1][0]} hold {in_units(size)}."
    return f"{told} Look for code that keeps the tensors of earlier steps, such as a list of outputs."


def _largest_pile(model: torch.nn.Module, device: torch.device) -> list[tuple[tuple[int, ...], int]]:
    """Shapes and bytes of tensors with one last dimension, as the outputs of batches of any length have."""
    weights = {tuple(each.shape) for each in model.parameters()}  # as their gradients and moments are shaped
    piles: dict[tuple[int, ...], dict[int, tuple[tuple[int, ...], int]]] = defaultdict(dict)
    for tensor in held_tensors():
        for key, storage in storages_of([tensor], device).items():
            with torch._C.DisableTorchFunctionSubclass():
                shape = tuple(tensor.shape)
            if shape not in weights:
                piles[(len(shape), *shape[-1:])][key] = shape, storage.nbytes()
    found = [list(each.values()) for each in piles.values()]
    return max(found, key=lambda pile: sum(nbytes for _, nbytes in pile), default=[])
