"""Describes a user's loop to the core."""

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from keepstep._session import Advice, Host, HostSpec, Whereabouts, is_distributed, unwrapped
from keepstep.loop._framework import Framework
from keepstep.loop._state import Position

_ADVICE = Advice(
    option="Guarded(model, optimizer, {option})",
    accumulation="Pass accumulate=True for each batch of a step but the last, also in a short step.",
)


class LoopHost(Host):
    def __init__(self, framework: Framework) -> None:
        model = framework.model
        world_size = 1
        if is_distributed(model):
            world_size = dist.get_world_size()
        super().__init__(unwrapped(model), HostSpec(world_size, advice=_ADVICE))
        self.position = Position()
        self.loaders: list[object] = []
        self._framework = framework

    def wrapped(self) -> nn.Module:
        return self._framework.model

    def optimizers(self) -> list[Optimizer]:
        return self._framework.optimizers_for_core()

    def device(self) -> torch.device:
        model = self.wrapped()
        for parameter in model.parameters():
            if parameter.device.type != "cpu":
                return parameter.device
        # Offloaded parameters lie on the CPU, although the model computes on the device.
        if is_distributed(model) and "nccl" in dist.get_backend():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def step_count(self) -> int:
        return self.position.batches

    def train_loaders(self) -> list[object]:
        return self.loaders

    def whereabouts(self) -> Whereabouts:
        if self.position.saved_at is None:
            return Whereabouts()
        return Whereabouts(checkpoint=f"the state_dict() of step {self.position.saved_at}")

    def check(self, for_steps: bool) -> None:
        if for_steps:
            self._framework.check_steps()
