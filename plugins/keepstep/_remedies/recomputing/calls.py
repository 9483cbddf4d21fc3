"""One call of a unit, which backward repeats. The repeat sees what the call saw, and leaves no trace."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError, checkpoint, set_checkpoint_early_stop

from keepstep._containers.batches import mapped, tensors
from keepstep._step.state.model.modules import is_engines
from keepstep._step.state.rng.global_state import RandomState
from keepstep._step.state.saver import StateSaver
from keepstep._tensors import is_plain

_PLAIN = (bool, int, float, str, type(None), list, tuple, Tensor)
_DEPTH = 16  # of the objects in an argument that are copied, ample for nested key-value caches
_SAMPLE = 256  # elements of an output that are compared


class Settings(NamedTuple):
    saver: StateSaver
    copies_inputs: bool  # for a model that overwrites a unit's input
    compares_outputs: bool  # syncs the device
    cleanup: ExitStack  # runs after the batch's passes


class _Input(NamedTuple):
    """Stands for a tensor that torch's checkpoint keeps, so that it can be moved to the host."""

    position: int


def _copied(value: Any, depth: int = _DEPTH, twins: dict[int, Any] | None = None) -> Any:
    """New containers and objects around the same tensors. A unit may add to a cache that it is given."""
    twins = {} if twins is None else twins
    if not depth or isinstance(value, Tensor) or callable(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(_copied(item, depth - 1, twins) for item in value)
    if type(value) is dict:
        return {key: _copied(item, depth - 1, twins) for key, item in value.items()}
    if id(value) in twins or not getattr(value, "__dict__", None):
        return twins.get(id(value), value)
    try:
        twin = twins[id(value)] = copy.copy(value)
    except TypeError:  # such as a Python module
        return value
    if twin is not value:
        vars(twin).update(_copied(vars(value), depth - 1, twins))
    return twin


def _replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {key: _replaced(item, kind, change) for key, item in value.items()}
    return type(value)(_replaced(i, kind, change) for i in value) if type(value) in (list, tuple) else value


class _ModuleState:
    """A module's buffers, mode and plain attributes, such as the adapter in use."""

    def __init__(self, module: nn.Module, saver: StateSaver) -> None:
        self._module = module
        own = vars(module).items()
        self._attributes = {k: _copied(v, 1) for k, v in own if isinstance(v, _PLAIN) and not is_engines(k)}
        self._generators = [(v, v.get_state()) for _, v in own if isinstance(v, torch.Generator)]
        buffers = [(name, each) for name, each in module._buffers.items() if each is not None]
        self._buffers = {n: each.detach().clone() for n, each in buffers if saver.may_change(module, n)}

    @contextmanager
    def again(self) -> Iterator[None]:
        attributes, buffers = vars(self._module), self._module._buffers
        with ExitStack() as undo:
            undo.callback(attributes.update, {k: attributes[k] for k in self._attributes if k in attributes})
            attributes.update(_copied(self._attributes, 2))
            for name, values in self._buffers.items():
                undo.callback(buffers.__setitem__, name, buffers[name])
                buffers[name] = values.clone()
            for generator, state in self._generators:
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            yield


class Call:
    def __init__(
        self, name: str, forward: Callable[..., Any], modules: Sequence[nn.Module], settings: Settings
    ) -> None:
        self._name, self._forward, self._settings = name, forward, settings
        self._random = RandomState(settings.saver.device)
        self._states = [_ModuleState(module, settings.saver) for module in modules]
        self._given: Any = None  # the caller's own arguments, for the first run
        self._samples: list[Tensor] = []

    def run(self, args: Any, kwargs: Any) -> Any:
        inputs: list[Tensor] = []

        def kept(tensor: Tensor) -> _Input:
            inputs.append(tensor.clone() if self._settings.copies_inputs else tensor)
            return _Input(len(inputs) - 1)

        self._given, self._arguments = (
            (args, kwargs),
            _replaced(_copied((args, kwargs)), Tensor, kept),
        )
        try:
            with set_checkpoint_early_stop(not self._settings.compares_outputs):
                return checkpoint(self._either_run, *inputs, use_reentrant=False, preserve_rng_state=False)
        finally:
            inputs.clear()

    def _either_run(self, *inputs: Tensor) -> Any:
        given, self._given = self._given, None
        if given is None:
            return self._repeat(mapped(inputs, torch.clone) if self._settings.copies_inputs else inputs)
        output = self._forward(*given[0], **given[1])
        self._samples = self._sampled(output)
        if self._settings.compares_outputs:
            _repeat_first(output, unused := [_node_with_saved_tensor()])
            self._settings.cleanup.callback(unused.clear)  # a cycle through the graph is never collected
        return output

    def _repeat(self, inputs: Sequence[Tensor]) -> None:
        args, kwargs = _replaced(_copied(self._arguments), _Input, lambda i: inputs[i.position])
        with ExitStack() as undo:
            undo.callback(RandomState(self._settings.saver.device).restore)
            self._random.restore()
            undo.enter_context(self._settings.saver.outside.leaving_no_trace(self._settings.compares_outputs))
            for state in self._states:
                undo.enter_context(state.again())
            samples = self._sampled(self._forward(*args, **kwargs))
        if self._settings.compares_outputs:
            _node_with_saved_tensor()
        if len(samples) != len(self._samples) or not all(map(_are_close, samples, self._samples)):
            raise CheckpointError(f"{self._name} gives another output when it runs again.")

    def _sampled(self, output: Any) -> list[Tensor]:
        found = [each.detach() for _, each in tensors(output)] if self._settings.compares_outputs else []
        rows = [
            each.flatten() for each in found if each.is_floating_point() and is_plain(each) and each.numel()
        ]
        return [row[:: len(row) // _SAMPLE | 1].nan_to_num(0, 0, 0) for row in rows]


def _node_with_saved_tensor() -> Any:
    return torch.ones((), device="cpu", requires_grad=True).sin().grad_fn


def _repeat_first(output: Any, unused: list[Any]) -> None:
    """Starts the repeat before the backward of any layer. Run to its end from inside one, it would have
    ZeRO-3 release the weights that this layer still needs.
    """

    def unpack(_: object) -> None:
        while unused:
            _ = unused.pop()._saved_self

    for _, tensor in tensors(output):
        if tensor.grad_fn:
            tensor.grad_fn.register_prehook(unpack)


def _are_close(a: Tensor, b: Tensor) -> bool:
    """Not equal, because kernels that add atomically round differently from run to run."""
    rounding = max(1e-4, 4 * torch.finfo(a.dtype).eps)
    return a.shape == b.shape and bool((a - b).abs().max() <= rounding * b.abs().max())
