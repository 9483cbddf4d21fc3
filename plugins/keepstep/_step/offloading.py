"""The remedy of moving the activations that autograd saves to the host, until backward needs them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from keepstep._report import say
from keepstep._step.interface import Step
from keepstep._step.passes import PassRunner
from keepstep._step.remedies import Refusal, Remedy, Shortage
from keepstep._step.window import Window
from keepstep._tensors import is_plain


class _OnHost(NamedTuple):
    """The memory that a tensor spans. Its strides come back too: kernels and compiled graphs rely on them."""

    span: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    device: torch.device


def _pack(tensor: Tensor) -> Tensor | _OnHost:
    is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    if is_weight:  # the very tensor, because an engine frees its memory and gathers into it again
        return tensor
    tensor = tensor.detach()
    if tensor.numel() < 2 or not is_plain(tensor):
        return tensor
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    span = torch.empty(length, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    span.copy_(tensor.as_strided((length,), (1,)), non_blocking=tensor.is_cuda)
    return _OnHost(span, tensor.shape, tensor.stride(), tensor.device)


def _unpack(saved: Tensor | _OnHost) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    return saved.span.to(saved.device, non_blocking=True).as_strided(saved.shape, saved.strides)


class Offloading(Remedy):
    is_on = _was_on = False

    def begin(self, step: Step) -> bool:
        return step.is_training

    def propose(self, shortage: Shortage) -> int:
        if self.is_on:
            raise Refusal("Moving the saved activations to the host was not enough.")
        return 1

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        self.is_on = True
        say("AutoMicrobatch: out of memory in training. Redoing the batch with its activations on the host.")

    def around_passes(self, step: Step, window: Window, passes: PassRunner) -> AbstractContextManager[object]:
        self._was_on |= self.is_on
        return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack) if self.is_on else nullcontext()

    def ease(self, step: Step, passes: int) -> bool:
        was_on, self.is_on = self.is_on, False
        return was_on

    def metrics(self, retries: int) -> dict[str, int]:
        return {"offloading": self.is_on} if self._was_on else {}

    def summary(self) -> str:
        return "Saved activations go to the host." * self.is_on
