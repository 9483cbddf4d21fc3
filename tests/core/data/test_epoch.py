"""`Session.epoch` with a bare loader, under the toy trainer, which reads one batch ahead."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from support import engines, noisy_data, ranks, toy
from support.toy_adapter import KeepStep
from support.toy_trainer import Callback, Trainer


class Saver(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_batch_end(self, trainer, index):
        trainer.save(self.folder / f"step{trainer.steps}")


def fit(loader, callbacks, resume=None):
    """Returns the weights after one epoch, and its number of steps."""
    model, optimizer = engines.wrap("ddp", noisy_data.net())
    noisy_data.seed(100 * bool(resume))
    trainer = Trainer(model, optimizer, toy.error, callbacks=callbacks)
    trainer.fit(loader, resume=resume)
    return engines.full_weights(model), trainer.steps


def rows(batches):
    return toy.batch(ranks.rank())[:1] + torch.arange(2.0 * batches)[:, None] / 10


LOADERS = {
    "shuffled": lambda: DataLoader(rows(5), 2, shuffle=True),
    "uneven": lambda: DataLoader(rows(5 - 3 * ranks.rank()), 2, shuffle=True),
    "stateful": lambda: StatefulDataLoader(rows(5), 2),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_from_within_the_epoch_ends_on_the_weights_of_an_unbroken_run(kind, tmp_path, caplog):
    options = {"exact_resume": {"same_data": kind == "stateful"}}

    def case():
        unbroken, steps = fit(LOADERS[kind](), [Saver(tmp_path), KeepStep(**options)])
        resumed = {}
        for step in (1, 3, 4):
            resumed[step], last = fit(LOADERS[kind](), [KeepStep(**options)], tmp_path / f"step{step}")
            assert last == steps
        return steps, noisy_data.differing(resumed, unbroken), "may differ" in caplog.text

    assert ranks.run(case) == [(5, [], False)] * 2
