"""Finds where a NaN or an infinity first appears in this rank's passes. Slow, so only for a replay."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from keepstep._containers.batches import tensors
from keepstep._heap import instances_of
from keepstep._patching import EagerHook, after_forward, before_forward
from keepstep._tensors import dense_values


class Origins(ExitStack):
    """Hooks each module, and each autograd node, which sees a gradient before any engine reduces it."""

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        # They are kept by id, because the hash of a torchmetrics Metric changes.
        self._names = {id(module): name for module, name in names.items()}
        self._calling = ["the loss"]
        # A weight's node outlasts a pass, so its hook is added once, and is removed at the end.
        self._weights: set[Node] = set()
        # These tell where a value was first not finite, in the words of a message.
        self._in_forward = ""
        self._in_backward = ""
        self._has_bad_loss = False
        self.has_reached_weights = False
        self.enter_context(torch.compiler.set_stance("force_eager"))
        for module in names:
            if isinstance(module, torch.jit.ScriptModule):
                continue
            self.enter_context(before_forward(module, EagerHook(self._before_call)))
            self.enter_context(after_forward(module, EagerHook(self._after_call)))

    def forget(self) -> None:
        """Forgets what earlier passes have shown, and keeps the hooks."""
        self._in_forward = ""
        self._in_backward = ""
        self._has_bad_loss = False
        self.has_reached_weights = False

    def finding(self) -> str:
        """Returns nothing if no loss and no weight's gradient was affected, as by a NaN that is masked."""
        if self._has_bad_loss and self._in_forward:
            return self._in_forward
        if self._has_bad_loss:
            return "every submodule's output is finite, so it begins outside them"
        if self.has_reached_weights:
            return self._in_backward
        return ""

    def see_loss(self, loss: Tensor) -> None:
        self._has_bad_loss |= not is_finite(loss)
        self._claim(loss)

    def _before_call(self, module: nn.Module, args: object) -> None:
        self._claim(args)
        self._calling.append(self._names[id(module)] or type(module).__name__)

    def _after_call(self, module: nn.Module, _: object, output: object) -> None:
        self._claim(output)
        name = self._calling.pop()
        is_new = self._names[id(module)] and not self._in_forward
        if is_new and not all(is_finite(each, masks_count=True) for _, each in tensors(output)):
            self._in_forward = f"the first module whose output is not finite is {name}"

    def _claim(self, values: object) -> None:
        """The nodes behind these values that no module has claimed were made by the one that is running."""
        name = self._calling[-1]
        pending: list[Node | None] = [each.grad_fn for _, each in tensors(values)]
        while pending:
            node: Any = pending.pop()
            if node is None:
                continue
            if hasattr(node, "variable"):
                if node not in self._weights:
                    self._weights.add(node)
                    self.enter_context(node.register_prehook(partial(self._at_weight, name)))
            elif "keepstep" not in node.metadata:
                node.metadata["keepstep"] = True
                node.register_hook(partial(self._at_node, f"{name}, at {node.name()}"))
                pending += [earlier for earlier, _ in node.next_functions]

    def _at_node(self, place: str, gradients: Sequence[Tensor | None], _: object) -> None:
        """Backward reaches the origin first, so only the first such node is kept."""
        if not self._in_backward and not all(is_finite(each) for each in gradients if each is not None):
            self._in_backward = f"its gradient is first not finite in {place}"

    def _at_weight(self, name: str, gradients: Sequence[Tensor | None]) -> None:
        self._at_node(name, gradients, None)
        self.has_reached_weights |= not all(is_finite(each) for each in gradients if each is not None)


def is_finite(tensor: Tensor, masks_count: bool = False) -> bool:
    """With `masks_count`, minus infinity passes, since masks and logits hold it. It syncs the device."""
    if not tensor.is_floating_point() or tensor.is_meta:
        return True
    values = dense_values(tensor.detach())
    if masks_count:
        return bool((values < torch.inf).all())
    return bool(values.isfinite().all())


def loss_scalers() -> list[torch.amp.GradScaler]:
    """No trainer tells of a scaler in the user's own code, so this searches all objects. It is slow."""
    return [each for each in instances_of(torch.amp.GradScaler) if each.is_enabled()]
