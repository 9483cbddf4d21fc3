"""One call of a unit, which backward repeats. The repeat sees what the call saw, and leaves no trace."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError, checkpoint, set_checkpoint_early_stop

from keepstep._containers.batches import tensors
from keepstep._containers.walker import BUILT_INS
from keepstep._step.state.model.modules import is_engine_attribute
from keepstep._step.state.rng.global_state import RandomState
from keepstep._step.state.saver import StateSaver
from keepstep._tensors import is_plain, version

_PLAIN = (bool, int, float, str, type(None), list, tuple, Tensor)
# The objects in an argument are copied to this depth, which is ample for nested key-value caches.
_DEPTH = 16
# About so many elements of an output are compared.
_SAMPLE = 256

# Backward may repeat a call on a thread of its own, so each thread has its own value.
_is_in_call = ContextVar("is_in_call", default=False)


def is_in_call() -> bool:
    """Tells whether the caller runs under keepstep's own checkpoint, in forward or in its repeat."""
    return _is_in_call.get()


class Settings(NamedTuple):
    """What the calls of one batch share."""

    saver: StateSaver
    # A model that overwrites a unit's input needs this.
    copies_inputs: bool
    # Whether a repeat's output is compared with the first, which syncs the device.
    compares_outputs: bool
    # Whether the step may freeze or update weights between a call and its repeat.
    is_manual: bool
    # It is closed after the batch's passes.
    cleanup: ExitStack


class _Arguments(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def with_leaves(self, change: Callable[[object], object]) -> "_Arguments":
        """Returns a copy in which `change` has replaced each leaf of the dicts, lists and tuples."""
        return _Arguments(*BUILT_INS.with_leaves(_copied(tuple(self), _DEPTH, {}), change))


class _Input(NamedTuple):
    """Stands for a tensor that torch's checkpoint keeps, so that it can be moved to the host."""

    position: int


def _copied(value: object, depth: int, twins: dict[int, object]) -> Any:
    """Returns new containers and objects around the same tensors, since a unit may add to a cache.

    `twins` has the copy of each object by its id, so that two references to one object stay that.
    """
    if not depth or isinstance(value, Tensor) or callable(value):
        return value
    if kind := BUILT_INS.kind_of(value):
        children = {key: _copied(child, depth - 1, twins) for key, child in kind.children(value).items()}
        return kind.rebuilt(value, children)
    if id(value) in twins:
        return twins[id(value)]
    if not getattr(value, "__dict__", None):
        return value
    try:
        twin = copy.copy(value)
    except TypeError:
        # A Python module cannot be copied, for one.
        return value
    twins[id(value)] = twin
    if twin is not value:
        vars(twin).update(_copied(vars(value), depth - 1, twins))
    return twin


class _ModuleState:
    """A module's buffers, mode and plain attributes, such as the adapter in use."""

    def __init__(self, module: nn.Module, saver: StateSaver) -> None:
        self._module = module
        self._attributes: dict[str, object] = {}
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._buffers: dict[str, Tensor] = {}
        for name, value in vars(module).items():
            if isinstance(value, torch.Generator):
                self._generators.append((value, value.get_state()))
            elif isinstance(value, _PLAIN) and not is_engine_attribute(name):
                self._attributes[name] = _copied(value, 1, {})
        for name, buffer in module._buffers.items():
            if buffer is not None and saver.may_change(module, name):
                self._buffers[name] = buffer.detach().clone()

    @contextmanager
    def again(self) -> Iterator[None]:
        """Puts the saved state in place for a repeat, and the present one back after it."""
        attributes = vars(self._module)
        buffers = self._module._buffers
        with ExitStack() as undo:
            undo.callback(attributes.update, {k: attributes[k] for k in self._attributes if k in attributes})
            attributes.update(_copied(self._attributes, 2, {}))
            for name, values in self._buffers.items():
                undo.callback(buffers.__setitem__, name, buffers[name])
                buffers[name] = values.clone()
            for generator, state in self._generators:
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            yield


class _Weights:
    """A unit's parameters as a call has found them. A manual step may toggle or update them after it."""

    def __init__(self, name: str, modules: Sequence[nn.Module]) -> None:
        self._name = name
        found = [each for module in modules for each in dict.values(module._parameters)]
        # FSDP1 shows views in their place, which are its own to manage.
        self._parameters = [each for each in found if isinstance(each, nn.Parameter)]
        self._requires_grad = [each.requires_grad for each in self._parameters]
        self._versions = list(map(version, self._parameters))

    @contextmanager
    def again(self) -> Iterator[None]:
        """Freezes for a repeat what was frozen in the call, since that decides what autograd saves."""
        if list(map(version, self._parameters)) != self._versions:
            raise CheckpointError(
                f"The weights of {self._name} have changed between its forward and backward."
            )
        with ExitStack() as undo:
            for parameter, requires_grad in zip(self._parameters, self._requires_grad, strict=True):
                if parameter.requires_grad != requires_grad:
                    undo.callback(parameter.requires_grad_, parameter.requires_grad)
                    parameter.requires_grad_(requires_grad)
            yield


class Call:
    """It must be made right before `run`, since it saves the state that the call begins with."""

    def __init__(
        self, name: str, forward: Callable[..., object], modules: Sequence[nn.Module], settings: Settings
    ) -> None:
        self._name = name
        self._forward = forward
        self._settings = settings
        self._random = RandomState(settings.saver.device)
        self._states: list[_ModuleState | _Weights] = [_ModuleState(each, settings.saver) for each in modules]
        if settings.is_manual:
            self._states.append(_Weights(name, modules))
        # The first run gets the caller's own arguments. Repeats get copies, with an `_Input` for each tensor.
        self._given: _Arguments | None = None
        self._kept = _Arguments((), {})
        self._samples: list[Tensor] = []

    def run(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        inputs: list[Tensor] = []

        def set_aside(leaf: object) -> object:
            if not isinstance(leaf, Tensor):
                return leaf
            inputs.append(self._protected(leaf))
            return _Input(len(inputs) - 1)

        self._kept = _Arguments(args, kwargs).with_leaves(set_aside)
        self._given = _Arguments(args, kwargs)
        try:
            with set_checkpoint_early_stop(not self._settings.compares_outputs):
                return checkpoint(self._either_run, *inputs, use_reentrant=False, preserve_rng_state=False)
        finally:
            inputs.clear()

    def _protected(self, tensor: Tensor) -> Tensor:
        """Returns a copy, if the model may overwrite the input."""
        if not self._settings.copies_inputs:
            return tensor
        twin = tensor.clone()
        # The copy of a slice has other strides, for which a layer may save other tensors. A manual step's
        # inputs are copied only as a precaution, which must not itself make the repeat fail.
        if self._settings.is_manual and is_plain(twin) and twin.stride() != tensor.stride():
            return tensor
        return twin

    def _either_run(self, *inputs: Tensor) -> object:
        """Torch's checkpoint calls one function both in forward and for each repeat."""
        given = self._given
        self._given = None
        token = _is_in_call.set(True)
        try:
            if given is not None:
                return self._first_run(given)
            self._repeat(inputs)
            return None
        finally:
            _is_in_call.reset(token)

    def _first_run(self, given: _Arguments) -> object:
        output = self._forward(*given.args, **given.kwargs)
        self._samples = self._sampled(output)
        if self._settings.compares_outputs:
            unused = [_node_with_saved_tensor()]
            _repeat_first(output, unused)
            # A cycle through the graph is never collected.
            self._settings.cleanup.callback(unused.clear)
        return output

    def _repeat(self, inputs: Sequence[Tensor]) -> None:
        inputs = [self._protected(each) for each in inputs]

        def put_back(leaf: object) -> object:
            if isinstance(leaf, _Input):
                return inputs[leaf.position]
            return leaf

        args, kwargs = self._kept.with_leaves(put_back)
        with ExitStack() as undo:
            undo.callback(RandomState(self._settings.saver.device).restore)
            self._random.restore()
            undo.enter_context(self._settings.saver.outside.leaving_no_trace(self._settings.compares_outputs))
            for state in self._states:
                undo.enter_context(state.again())
            samples = self._sampled(self._forward(*args, **kwargs))
        # The checkpoint expects as many saved tensors as the first run has made.
        if self._settings.compares_outputs:
            _node_with_saved_tensor()
        if len(samples) != len(self._samples) or not all(map(_are_close, samples, self._samples)):
            raise CheckpointError(f"{self._name} gives another output when it runs again.")

    def _sampled(self, output: object) -> list[Tensor]:
        if not self._settings.compares_outputs:
            return []
        samples = []
        for _, tensor in tensors(output):
            values = tensor.detach()
            if values.is_floating_point() and is_plain(values) and values.numel():
                # An odd stride does not keep to a few columns.
                stride = values.numel() // _SAMPLE | 1
                samples.append(values.flatten()[::stride].nan_to_num(0, 0, 0))
        return samples


def _node_with_saved_tensor() -> object:
    return torch.ones((), device="cpu", requires_grad=True).sin().grad_fn


def _repeat_first(output: object, unused: list[Any]) -> None:
    """Starts the repeat before the backward of any layer, by reading the `unused` node's saved tensor.

    If it ran to its end from inside a layer's backward, ZeRO-3 would release weights that the layer needs.
    """

    def unpack(_: object) -> None:
        while unused:
            _ = unused.pop()._saved_self

    for _, tensor in tensors(output):
        if tensor.grad_fn:
            tensor.grad_fn.register_prehook(unpack)


def _are_close(a: Tensor, b: Tensor) -> bool:
    """They need not be equal, because kernels that add atomically round differently from run to run."""
    rounding = max(1e-4, 4 * torch.finfo(a.dtype).eps)
    return a.shape == b.shape and bool((a - b).abs().max() <= rounding * b.abs().max())
