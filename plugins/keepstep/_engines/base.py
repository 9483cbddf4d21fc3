"""The interface of an engine. As it stands, it is the engine of a model that nothing distributes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from keepstep._patching import require
from keepstep._tensors import local, version
from keepstep._tree import join, own_parameters, read_all

# A slot is where a model holds a parameter: a module, and the name of the parameter in it.
Slot = tuple[nn.Module, str]
# It is called with a slot, the parameter that the optimizer knows, and the view that a forward pass uses.
ViewHook = Callable[[Slot, Tensor, Tensor], None]


class Replica(NamedTuple):
    """Trainable values that should be equal on several ranks."""

    name: str
    values: Tensor
    shard: tuple[int, ...] = ()  # Ranks with the same shard hold the same values.


class Engine:
    """What keepstep needs to know of, and to do to, whatever spreads a model over the ranks.

    A constructor requires the private names that every guard relies on. Those that only a reset needs are
    left to `check_reset`, so that their absence does not switch the other guards off.
    """

    name = "no engine"
    wraps_all = False  # whether its one unit is a wrapper around the whole model
    gathers = False  # whether a forward pass needs the other ranks
    swaps_parameters = False  # whether it puts parameters in and out of modules all the time

    def __init__(self, model: nn.Module) -> None:
        require(torch, "_foreach_norm")
        self.model = model
        self.roots: Sequence[nn.Module] = _outermost_units(model, self.is_unit)

    @staticmethod
    def is_unit(module: nn.Module) -> bool:
        """Whether this engine has wrapped or sharded that very module."""
        return False

    def averaging_groups(self) -> list[list[ProcessGroup]]:
        """Returns, for each unit, the process groups over which its gradient is averaged."""
        return []

    # Running an attempt, and taking it back.

    def check_reset(self, training: bool) -> None:
        """Raises UnsupportedError if `reset` would not work, for a setting or for a missing private name."""

    def mend(self, cleanup: ExitStack) -> None:
        """Has an engine that is known to add gradients up wrongly do it right, while a loop trains."""

    def prepare(self, training: bool) -> None:
        """Does the lazy set-up that an abandoned attempt would leave half done. Collective."""

    def accumulating(self) -> AbstractContextManager[object]:
        """Surrounds a forward and backward pass that is not the last before the optimizer's step."""
        return nullcontext()

    def reset(self, training: bool) -> None:
        """Returns to "between steps" from any point of a step, and in training drops all gradients.

        Every rank calls it, with an idle device, because it frees what streams may use and drops the events
        that they wait for. It issues no collective.
        """
        if training:
            self.model.zero_grad(set_to_none=True)

    def drop_gradients(self, optimized: Iterable[Tensor]) -> None:
        """Follows a reset in training, since the optimizer may have parameters outside the model."""
        for parameter in optimized:
            parameter.grad = None

    def reset_alone(self) -> None:
        """Resets after an evaluation step while the other ranks go on, which works if nothing `gathers`."""

    # A manual step, which runs backward itself, and may set how the engine syncs.

    def save_switches(self) -> Callable[[], None]:
        """Returns a function that puts back what such a step may set, once its gradients are back."""
        return lambda: None

    def is_set_up_due(self) -> bool:
        """Whether the coming backward pass may begin with the work of `prepare`. All ranks agree."""
        return False

    def manual_backward(self) -> AbstractContextManager[object]:
        """Surrounds each of its backward passes."""
        return nullcontext()

    def gathered_parameters(self) -> set[Tensor]:
        """Returns those, as the optimizer knows them, whose gathered copies the next forward would reuse."""
        return set()

    def copies_requiring_grad(self) -> dict[Tensor, bool]:
        """Tells for each gathered copy that keeps its own `requires_grad` what that is, by its parameter."""
        return {}

    def has_hidden_gradients(self) -> bool:
        """Whether gradients are waiting anywhere but in the `grad` of the optimizer's parameters."""
        return False

    # The optimizer's step.

    def skip_step(self) -> None:
        """Takes the place of an optimizer step for which no rank has a gradient."""

    def inner_optimizers(self, optimizers: Iterable[object]) -> list[Optimizer]:
        """Returns the torch optimizers that change the weights, inside any wrappers of the trainer's."""
        innermost = dict.fromkeys(map(_innermost_optimizer, optimizers))
        # A wrapper may subclass Optimizer without running its constructor, and then it takes no hooks.
        return [each for each in innermost if hasattr(each, "_optimizer_step_pre_hooks")]

    def skips_overflows(self) -> bool:
        """Whether the user has set it up to leave out an update that is not finite, as a loss scaler does."""
        return False

    def scales_loss(self) -> bool:
        """Whether it has a loss scaler of its own, for which an overflow now and then is normal."""
        return False

    def dropped_updates(self) -> int:
        """Counts the updates left out for not being finite. All ranks agree, and the device is not synced."""
        return 0

    def closes_window(self) -> bool | None:
        """Whether the optimizer steps after the coming batch. It is None unless the engine counts batches."""
        return None

    # Gradients.

    def waiting_gradients(self, parameters: Iterable[Tensor]) -> Sequence[object]:
        """Returns items of which any is true if a reset would lose a gradient.

        Only reading the items syncs the device, so a caller can take them in each step and read them after
        a failure.
        """
        gradients = self.gradients(parameters)
        waiting: list[object] = [any(gradient.is_sparse for gradient in gradients)]
        dense = [gradient.detach() for gradient in gradients if not gradient.is_sparse and gradient.numel()]
        if dense:
            waiting.extend(torch._foreach_norm(dense))
        return waiting

    def gradient_stamp(self, parameters: Iterable[Tensor]) -> object:
        """Returns a value that changes whenever a gradient does, without reading the device."""
        gradients = read_all(parameters, "grad")
        return [None if each is None else (id(each), version(local(each))) for each in gradients]

    def gradients(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Returns this rank's parts of the gradients, which a hook could change after backward."""
        return [local(gradient) for gradient in read_all(parameters, "grad") if gradient is not None]

    def gradient_leaf(self, parameter: Tensor) -> Tensor | None:
        """Returns the tensor in which autograd accumulates a parameter's gradient, or None for a view."""
        return parameter

    def watching_views(self, notice: ViewHook) -> AbstractContextManager[object]:
        """Tells `notice` of each view that takes the place of a parameter in a forward pass."""
        return nullcontext()

    # Parameters.

    def slots(self, modules: Iterable[nn.Module]) -> dict[Slot, tuple[Tensor, torch.Size]]:
        """Returns what each slot of these modules holds, whatever the engine shows in it at the moment.

        That is the parameter as the optimizer knows it, which may be sharded or flat, and its whole shape.
        """
        return {
            (module, name): (parameter, shape_of(parameter))
            for module in modules
            for name, parameter in own_parameters(module)
        }

    def own_weights(self, names: Mapping[nn.Module, str]) -> dict[str, Tensor]:
        """Returns the tensors in which this rank keeps the weights between steps. Tied ones count once."""
        by_id: dict[int, tuple[str, Tensor]] = {}
        for (module, name), (parameter, _) in self.slots(names).items():
            if module in names:
                stored = getattr(parameter, "ds_tensor", parameter)  # ZeRO-3 leaves the parameter empty.
                by_id[id(parameter)] = (join(names[module], name), stored)
        return dict(by_id.values())

    def frozen_for_good(self) -> set[Tensor]:
        """Returns the parameters that it will not train even if they thaw. Ask before the first step."""
        return set()

    def replace_parameter(self, old: Tensor, new: Tensor | None, name: str | None = None) -> None:
        """Learns that the model holds `new` in place of `old`, under `name` if that has changed too."""

    def is_replicated(self, parameter: Tensor) -> bool:
        """Whether all ranks should hold the same values in a parameter that is no DTensor."""
        return False

    def replicas(self, names: Mapping[nn.Module, str]) -> Iterator[Replica]:
        """Yields the trainable values that should be equal on several ranks."""
        for module, prefix in names.items():
            for name, parameter in own_parameters(module):
                if not parameter.requires_grad:
                    continue
                if isinstance(parameter, DTensor):
                    shard = _shard_held(parameter)
                    if len(shard) < len(parameter.placements):
                        yield Replica(join(prefix, name), local(parameter), shard)
                elif self.is_replicated(parameter):
                    yield Replica(join(prefix, name), parameter)


def shape_of(parameter: Tensor) -> torch.Size:
    """Returns the whole shape, also under ZeRO-3. A lazy parameter has none before its first forward pass."""
    if nn.parameter.is_lazy(parameter):
        return torch.Size()
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def optimized_parameters(optimizers: Iterable[object]) -> set[Tensor]:
    """Returns the parameters that these optimizers update, be they torch's or DeepSpeed's."""
    found: set[Tensor] = set()
    for optimizer in optimizers:
        for group in getattr(optimizer, "param_groups", ()):
            found.update(group["params"])
        # DeepSpeed puts flat partitions in the groups, and keeps the model's parameters under these names.
        for name in ("bit16_groups", "fp16_groups", "bf16_groups"):
            found.update(*getattr(optimizer, name, ()))
    return found


def _outermost_units(model: nn.Module, is_unit: Callable[[nn.Module], bool]) -> list[nn.Module]:
    """There may be several, since Composer shards each child of the model on its own."""
    if is_unit(model):
        return [model]
    units = [unit for child in model.children() for unit in _outermost_units(child, is_unit)]
    return list(dict.fromkeys(units))


def _innermost_optimizer(optimizer: object) -> Any:
    """Trainers' wrappers keep theirs in `optimizer`, and optimizers such as SAM in `base_optimizer`."""
    while True:
        inner = getattr(optimizer, "optimizer", getattr(optimizer, "base_optimizer", None))
        if not hasattr(inner, "step"):
            return optimizer
        optimizer = inner


def _shard_held(parameter: DTensor) -> tuple[int, ...]:
    """Returns this rank's coordinate in each dimension of the mesh over which the values differ."""
    coordinate = parameter.device_mesh.get_coordinate()
    if coordinate is None:
        return ()
    dimensions = zip(coordinate, parameter.placements, strict=False)
    return tuple(index for index, placement in dimensions if not placement.is_replicate())
