"""Tells whether a pass has returned a stock loss of its batch, and nothing else. Each part is held to it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from keepstep._containers.batches import tensors
from keepstep._integrations import stock_models
from keepstep._integrations.stock_models import UnknownLoss, Weight
from keepstep._patching import wrapped
from keepstep._remedies.splitting.counts import Count, rule_of
from keepstep._step.passes import PassHook, PassRunner
from keepstep._step.rules import Rule
from keepstep._step.step import Step
from keepstep._tensors import is_plain, version
from keepstep._weights import TokenCount

# On a single number, these nodes hand the gradient on as it is.
_PASSING = ("Alias", "Clone", "Mean", "Squeeze", "Sum", "ToCopy", "View")
_ENGINES = ("torch.distributed", "torch.nn.parallel", "deepspeed")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


class _Call(NamedTuple):
    """A stock loss that has been computed in this pass."""

    value: Tensor
    node: Node | None
    # There is more than one rule if several fields of the batch equal its labels.
    rules: Sequence[Rule]
    # If there is no rule, this says why.
    reason: str


class StockLossObserver(PassHook):
    """Watches one pass. It implements `LossObserver`, through which an adapter shows it the loss."""

    def __init__(self, batch: object) -> None:
        # After the pass, either the rules say how its loss weights rows, or the reason says why none does.
        self.rules: Sequence[Rule] = ()
        self.reason = "the step does not return a stock loss of transformers or TRL as it is"
        # The trainer has given the step this `num_items_in_batch`.
        self.num_items: object = None
        self._fields = {
            path: each.detach().clone() for path, each in tensors(batch) if is_plain(each.detach())
        }
        self._calls: list[_Call] = []
        # It says what the step has done that rules out a split, whatever its loss is.
        self._interference = ""
        self._has_returned = False

    @contextmanager
    def watching(self, step: Step, modules: Sequence[nn.Module], passes: PassRunner) -> Iterator[None]:
        """Surrounds the pass. The user's hooks are watched too, since one could make rows interact."""
        with ExitStack() as patches:
            for model in stock_models.found_in(modules):
                patches.enter_context(wrapped(model, "forward", partial(self._call_model, model)))
            for hooks in (getattr(module, name, {}) for module in modules for name in _HOOKS):
                own = {key: hook for key, hook in hooks.items() if not stock_models.is_stock(hook)}
                patches.callback(put_back_hooks, hooks, own)
                hooks.update({key: partial(self._run_hook, hook) for key, hook in own.items()})
            patches.enter_context(wrapped(Tensor, "register_hook", self._register_hook))
            patches.enter_context(wrapped(torch.autograd, "backward", self._backward))
            patches.enter_context(passes.hooked(self))
            patches.enter_context(step.observed_by(self))
            yield
        if self._interference:
            self.rules = ()
            self.reason = self._interference

    def call(
        self,
        compute: Callable[[], object],
        inputs: Mapping[str, object],
        weigh: Callable[[], Weight | UnknownLoss],
    ) -> object:
        """Runs a stock function of `inputs`. `weigh` says how its loss weights rows, if that is known."""
        matches = {
            name: self._fields_equal_to(each) for name, each in inputs.items() if name != "num_items_in_batch"
        }
        num_items = inputs.get("num_items_in_batch")
        result = compute()
        loss = next((each for _, each in tensors(result)), None)
        if loss is None or loss.ndim:
            return result
        rules: list[Rule] = []
        reason = ""
        weight = weigh()
        changed = [name for name, paths in matches.items() if paths == []]
        if num_items is not None and num_items is not self.num_items:
            changed.append("num_items_in_batch")
        if isinstance(weight, UnknownLoss):
            reason = weight.reason
        elif changed:
            reason = f"the stock loss is given {changed[0]!r}, which is no unchanged field of the batch"
        elif isinstance(weight, TokenCount):
            paths = sorted(matches[str(weight.field)] or (), key=lambda path: "label" not in path)
            rules = [Rule("mean", Count(path, -100, int(weight.shifted))) for path in paths]
        else:
            rules = [rule_of(weight)]
        self._calls.append(_Call(loss.detach().clone(), loss.grad_fn, rules, reason))
        return result

    def _fields_equal_to(self, value: object) -> list[str] | None:
        """Names the batch's fields that have its values, on any device. None means that it is no tensor."""
        found = None
        for _, tensor in tensors(value):
            like = [path for path, each in self._fields.items() if each.shape == tensor.shape]
            found = [path for path in like if _are_same(self._fields[path], tensor)]
            if not found or tensor.requires_grad:
                return []
        return found

    def _call_model(
        self, model: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        """Stands for a stock model's forward. After the loss has been returned, it is a recomputation."""
        if self._has_returned:
            return forward(*args, **kwargs)
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        inputs: dict[str, Any] = dict(zip(names, args, strict=False)) | kwargs
        weigh = partial(stock_models.weight_of, model, inputs)
        return self.call(partial(forward, *args, **kwargs), inputs, weigh)

    def after_forward(self, loss: Tensor | None) -> None:
        """A step that does not scale the user's loss need not show it earlier."""
        if not self._has_returned:
            self.returned(loss)

    def returned(self, loss: object) -> None:
        """The adapter tells what the user's step has returned, before the trainer scales it."""
        self._has_returned = True
        if not isinstance(loss, Tensor) or loss.ndim:
            return
        for call in self._calls:
            # A probe builds no graph. What it finds is seen again in every real pass.
            is_it = not loss.requires_grad or _leads_to(loss.grad_fn, loss.output_nr, call.node)
            if is_it and _are_same(call.value, loss):
                self.rules = call.rules
                self.reason = call.reason
        self._calls = []

    def refuse(self, reason: str) -> None:
        self._interference = reason

    def _run_hook(self, hook: Callable[..., object], *args: object) -> object:
        """Runs a hook of the user's, and notes whether it has replaced or written to a tensor."""
        given = [each for _, each in tensors(args)]
        before = [version(each) for each in given]
        result = hook(*args)
        is_replaced = result is not None and not any(result is each for each in args)
        if is_replaced or [version(each) for each in given] != before:
            self._interference = "a hook of yours changes an activation or its gradient"
        return result

    def _register_hook(
        self, register: Callable[..., object], tensor: Tensor, hook: Callable[..., object]
    ) -> object:
        if tensor.is_leaf or stock_models.is_stock(hook):
            return register(tensor, hook)
        return register(tensor, partial(self._run_hook, hook))

    def _backward(self, backward: Callable[..., None], *args: object, **kwargs: object) -> None:
        if not self._has_returned:
            self._interference = "the step runs a backward of its own"
        backward(*args, **kwargs)


def _are_same(kept: Tensor, tensor: Tensor) -> bool:
    """A trainer may cast the batch's floats to its precision."""
    if not is_plain(tensor.detach()):
        return False
    return bool(torch.allclose(kept.to(tensor), tensor.detach(), rtol=0, atol=0, equal_nan=True))


def _leads_to(node: Any, output: int, goal: Node | None) -> bool:
    """Tells whether backward takes a loss's gradient to `goal`, unchanged, and to nothing else."""
    if node is None:
        return False
    if node is goal:
        return True
    if hasattr(node, "_forward_cls"):
        is_passing = node._forward_cls.__module__.startswith(_ENGINES)
    else:
        is_passing = node.name().startswith(_PASSING)
    # DDP passes all of a model's outputs through one node, and only a single number can be the loss.
    edges = [(child, i) for child, i in node.next_functions if child and not child._input_metadata[i].shape]
    if not is_passing or node._input_metadata[output].shape or len(edges) != 1:
        return False
    child, child_output = edges[0]
    return _leads_to(child, child_output, goal)


def put_back_hooks(hooks: dict[int, Any], originals: Mapping[int, object]) -> None:
    """A hook that has been removed in the meantime stays removed."""
    hooks.update({key: hook for key, hook in originals.items() if key in hooks})
