"""A callback and the data module are reached only through Lightning's own code."""

import lightning
import pytest
import torch

from keepstep_lightning import KeepStep
from support import lightning_runs, toy
from support.outside_state import Shortage, allocate_too_much


class Counting(lightning.Callback):
    passes = 0

    def on_before_backward(self, *_):
        self.passes += 1


class Curriculum(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.rows = 0

    def train_dataloader(self):
        return toy.loader(4)


class Module(lightning_runs.Module):
    def training_step(self, x):
        self.trainer.datamodule.rows += len(x)
        return super().training_step(x)


def test_a_redo_changes_them_once():
    fault = Shortage("backward", 2, ranks=(0,))
    counting = Counting()
    data = Curriculum()
    lightning_runs.trainer("single", [KeepStep(), counting]).fit(Module(fault), data)
    assert fault.fired
    assert (counting.passes, data.rows) == (4, 4 * toy.BATCH)


class Averaging(lightning.Callback):
    """Its hook runs once for a batch, between the first forward and backward passes."""

    def __init__(self):
        self.updates = 0
        self.average = torch.zeros(toy.WIDTH)

    def on_before_zero_grad(self, trainer, module, optimizer):
        self.updates += 1
        self.average.data.lerp_(module.net.head.bias.data, 1 / self.updates)


class Limited(lightning_runs.Module):
    passes = Counting()

    def training_step(self, x):
        self.passes.on_before_backward()
        if self.fault.place == "rows" and self.fault.now >= self.fault.step and len(x) > toy.BATCH // 2:
            allocate_too_much()
        return super().training_step(x)


@pytest.mark.parametrize("place", ["forward", "backward", "rows"])
@pytest.mark.parametrize("step", [0, 2])
def test_what_a_hook_of_zero_grad_changes_stays(place, step):
    def run(fault, *callbacks):
        averaging = Averaging()
        lightning_runs.fit(Limited(fault), callbacks=[*callbacks, averaging])
        return averaging.updates, averaging.average

    found = run(Shortage(place, step, ranks=(0,)), KeepStep(auto_microbatch={"weight": "samples"}))
    torch.testing.assert_close(found, run(toy.Fault()))
