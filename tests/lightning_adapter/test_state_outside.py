"""A callback and the data module are reached only through Lightning's own code."""

import lightning

from keepstep_lightning import KeepStep
from support import lightning_runs, toy
from support.outside_state import Shortage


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
