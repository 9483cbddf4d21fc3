"""The interface of an engine, which is also the engine of a model that nothing wraps."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from keepstep._tensors import local, version
from keepstep._tree import join, own_parameters, read_all

Slot = tuple[nn.Module, str]  # a module, and the name of one of its parameters


class Replica(NamedTuple):
    name: str
    values: Tensor
    shard: tuple[int, ...] = ()  # ranks with the same shard hold the same values


class Engine:
    name = "no engine"
    wraps_all = False  # whether its one unit is a wrapper around the whole model
    gathers = False  # whether a forward pass needs the other ranks
    swaps_parameters = False  # whether it puts parameters in and out of modules all the time

    def __init__(self, model: Any) -> None:
        """Probes the private names that every guard uses."""
        self.model, self.roots = model, outermost_units(model, self.is_unit)

    @staticmethod
    def is_unit(module: nn.Module) -> bool:
        """Whether this engine has wrapped or sharded that very module."""
        return False

    def averaging_groups(self) -> list[list[Any]]:
        """For each unit, the process groups over which its gradient is averaged."""
        return []

    def check_reset(self, training: bool) -> None:
        """Probes the private names of a reset. Raises UnsupportedError if a step cannot be redone."""

    def prepare(self, training: bool) -> None:
        """Does the lazy set-up that an abandoned step would leave half done. Collective."""

    def accumulating(self) -> AbstractContextManager[object]:
        """Around a forward and backward pass that is not the last of its batch."""
        return nullcontext()

    def reset(self, training: bool) -> None:
        """Returns to "between steps" from any point of one, and after training drops all gradients.

        Every rank calls it, with an idle device, because it frees what streams may use and drops the events
        that they wait for. It issues no collective.
        """
        if training:
            self.model.zero_grad(set_to_none=True)

    def drop_gradients(self, optimized: Iterable[Tensor]) -> None:
        """After a reset in training. The optimizer may have parameters outside the model, as of a loss."""
        for parameter in optimized:
            parameter.grad = None

    def reset_alone(self) -> None:
        """Like `reset` after an evaluation step, while the other ranks go on. Only if nothing `gathers`."""

    def skip_step(self) -> None:
        """In place of an optimizer step for which no rank has a gradient."""

    def stepping(self, optimizers: Iterable[Any]) -> list[Any]:
        """The torch optimizers that change the weights, inside whatever wraps those of the trainer."""
        found = []
        for each in optimizers:
            while hasattr(inner := getattr(each, "optimizer", getattr(each, "base_optimizer", None)), "step"):
                each = inner
            found.append(each)
        return [each for each in dict.fromkeys(found) if hasattr(each, "_optimizer_step_pre_hooks")]

    def skips_overflows(self) -> bool:
        """Whether the user has set it up to leave out an update that is not finite, as a loss scaler does."""
        return False

    def scales_loss(self) -> bool:
        """Whether it has a loss scaler of its own, for which an overflow now and then is normal."""
        return False

    def dropped_updates(self) -> int:
        """How many it has left out for not being finite. The same on all ranks, with no device sync."""
        return 0

    def closes_window(self) -> bool | None:
        """Whether the optimizer steps after the coming batch. None unless the engine counts batches."""
        return None

    def waiting_gradients(self, parameters: Iterable[Tensor]) -> Sequence[object]:
        """Any item is true if a reset would lose a gradient. Only reading the items syncs the device."""
        found = self.gradients(parameters)
        dense = [gradient.detach() for gradient in found if not gradient.is_sparse and gradient.numel()]
        return [any(gradient.is_sparse for gradient in found), *(torch._foreach_norm(dense) if dense else ())]

    def gradient_stamp(self, parameters: Iterable[Tensor]) -> object:
        """Changes whenever a gradient does."""
        return [g if g is None else (id(g), version(local(g))) for g in read_all(parameters, "grad")]

    def gradients(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Those on this rank that a hook could change after backward."""
        return [local(gradient) for gradient in read_all(parameters, "grad") if gradient is not None]

    def own_weights(self, names: Mapping[nn.Module, str]) -> dict[str, Tensor]:
        """The tensors in which this rank keeps the weights between steps."""
        slots = self.slots(names).items()
        found = {
            id(p): (join(names[m], name), getattr(p, "ds_tensor", p))
            for (m, name), (p, _) in slots
            if m in names
        }
        return dict(found.values())

    def frozen_for_good(self) -> set[Tensor]:
        """The parameters that the engine will not train, even if they thaw. Ask before the first step."""
        return set()

    def slots(self, modules: Iterable[nn.Module]) -> dict[Slot, tuple[Any, torch.Size]]:
        """The parameter that the optimizer would know for each slot, with its whole shape."""
        return {(m, name): (p, shape_of(p)) for m in modules for name, p in own_parameters(m)}

    def replace_parameter(self, old: Any, new: Any | None, name: str | None = None) -> None:
        """The model now holds `new` in place of `old`, under `name` if that has changed too."""

    def gradient_leaf(self, parameter: Tensor) -> Tensor | None:
        """The tensor in which autograd accumulates a parameter's gradient. None if it is only a view."""
        return parameter

    def watching_views(self, notice: Callable[[Slot, Any, Tensor], None]) -> AbstractContextManager[object]:
        """Tells `notice` of each view that stands in for a parameter in a forward pass."""
        return nullcontext()

    def is_replicated(self, parameter: Tensor) -> bool:
        return False

    def replicas(self, names: Mapping[nn.Module, str]) -> Iterator[Replica]:
        """The trainable values that should be equal on several ranks."""
        for name, parameter in ((join(names[m], n), p) for m in names for n, p in own_parameters(m)):
            if parameter.requires_grad and isinstance(parameter, DTensor):
                places = zip(parameter.device_mesh.get_coordinate() or (), parameter.placements, strict=False)
                shard = tuple(place for place, how in places if not how.is_replicate())
                if len(shard) < len(parameter.placements):
                    yield Replica(name, local(parameter), shard)
            elif parameter.requires_grad and self.is_replicated(parameter):
                yield Replica(name, parameter)


def outermost_units(model: nn.Module, is_unit: Callable[[nn.Module], bool]) -> list[Any]:
    """There may be several: Composer shards each child of the model on its own."""
    if is_unit(model):
        return [model]
    return list(dict.fromkeys(unit for child in model.children() for unit in outermost_units(child, is_unit)))


def shape_of(parameter: Any) -> torch.Size:
    if nn.parameter.is_lazy(parameter):  # its first forward will tell
        return torch.Size()
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def optimized_parameters(optimizers: Iterable[Any]) -> set[Tensor]:
    groups = [group["params"] for each in optimizers for group in getattr(each, "param_groups", ())]
    # DeepSpeed puts flat partitions in the groups, and keeps the model's parameters aside.
    for name in ("bit16_groups", "fp16_groups", "bf16_groups"):
        groups += [group for each in optimizers for group in getattr(each, name, ())]
    return set().union(*groups)
