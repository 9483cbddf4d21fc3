"""Tells whether a pass has returned a stock loss of its batch, and nothing else. Each part is held to it."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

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
    value: Tensor
    node: Any
    rules: Sequence[Rule]  # more than one if several fields of the batch equal its labels
    reason: str  # why there are none


class StockLossObserver(PassHook):
    """Of one pass."""

    def __init__(self, batch: Any) -> None:
        self.rules: Sequence[Rule] = ()  # once the step has returned its loss
        self.reason = "the step does not return a stock loss of transformers or TRL as it is"
        self.num_items: object = None  # the `num_items_in_batch` that the trainer has given the step
        self._fields = {
            path: each.detach().clone() for path, each in tensors(batch) if is_plain(each.detach())
        }
        self._calls: list[_Call] = []
        self._interference = ""
        self._has_returned = False

    @contextmanager
    def watching(self, step: Step, modules: Sequence[nn.Module], passes: PassRunner) -> Iterator[None]:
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
        self, compute: Callable[[], Any], inputs: Mapping[str, Any], weigh: Callable[[], Weight | UnknownLoss]
    ) -> Any:
        """Runs a stock function of `inputs`. `weigh` says how its loss weights rows, if that is known."""
        places = {
            name: self._places_of(each) for name, each in inputs.items() if name != "num_items_in_batch"
        }
        num_items = inputs.get("num_items_in_batch")
        result = compute()
        loss = next((each for _, each in tensors(result)), None)
        if loss is None or loss.ndim:
            return result
        rules: list[Rule] = []
        reason = ""
        weight = weigh()
        changed = [name for name, paths in places.items() if paths == []]
        if num_items is not None and num_items is not self.num_items:
            changed.append("num_items_in_batch")
        if isinstance(weight, UnknownLoss):
            reason = weight.reason
        elif changed:
            reason = f"the stock loss is given {changed[0]!r}, which is no unchanged field of the batch"
        elif isinstance(weight, TokenCount):
            paths = sorted(places[str(weight.field)] or (), key=lambda path: "label" not in path)
            rules = [Rule("mean", Count(path, -100, int(weight.shifted))) for path in paths]
        else:
            rules = [rule_of(weight)]
        self._calls.append(_Call(loss.detach().clone(), loss.grad_fn, rules, reason))
        return result

    def _places_of(self, value: Any) -> list[str] | None:
        """The batch's fields that have its values, on any device. None if it holds no tensor."""
        found = None
        for _, tensor in tensors(value):
            like = [path for path, each in self._fields.items() if each.shape == tensor.shape]
            found = [path for path in like if _are_same(self._fields[path], tensor)]
            if not found or tensor.requires_grad:
                return []
        return found

    def _call_model(self, model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._has_returned:
            return forward(*args, **kwargs)
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        inputs = dict(zip(names, args, strict=False)) | kwargs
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
            is_it = _leads_to(loss.grad_fn, loss.output_nr, call.node) if loss.requires_grad else True
            if is_it and _are_same(call.value, loss):
                self.rules = call.rules
                self.reason = call.reason
        self._calls = []

    def refuse(self, reason: str) -> None:
        self._interference = reason

    def _run_hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        given = [each for _, each in tensors(args)]
        before = list(map(version, given))
        result = hook(*args)
        is_replaced = result is not None and not any(result is each for each in args)
        if is_replaced or list(map(version, given)) != before:
            self._interference = "a hook of yours changes an activation or its gradient"
        return result

    def _register_hook(self, register: Callable[..., Any], tensor: Tensor, hook: Callable[..., Any]) -> Any:
        if tensor.is_leaf or stock_models.is_stock(hook):
            return register(tensor, hook)
        return register(tensor, partial(self._run_hook, hook))

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._has_returned:
            self._interference = "the step runs a backward of its own"
        backward(*args, **kwargs)


def _are_same(kept: Tensor, tensor: Tensor) -> bool:
    """A trainer may cast the batch's floats to its precision."""
    if not is_plain(tensor.detach()):
        return False
    return bool(torch.allclose(kept.to(tensor), tensor.detach(), rtol=0, atol=0, equal_nan=True))


def _leads_to(node: Any, output: int, goal: Any) -> bool:
    """Whether backward takes a loss's gradient to `goal`, unchanged, and to nothing else."""
    if node is None or node is goal:
        return node is not None
    if hasattr(node, "_forward_cls"):
        is_passing = node._forward_cls.__module__.startswith(_ENGINES)
    else:
        is_passing = node.name().startswith(_PASSING)
    # DDP passes all of a model's outputs through one node, and only a single number can be the loss.
    edges = [(child, i) for child, i in node.next_functions if child and not child._input_metadata[i].shape]
    return (
        is_passing
        and not node._input_metadata[output].shape
        and len(edges) == 1
        and _leads_to(*edges[0], goal)
    )


def put_back_hooks(hooks: dict[int, Any], originals: dict[int, Any]) -> None:
    hooks.update({key: hook for key, hook in originals.items() if key in hooks})
