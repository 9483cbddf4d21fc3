"""Measures the private host memory of all of a node's ranks while ZeRO-3 loads one file of full weights."""

import tempfile
import threading
from functools import partial

import harness
import lightning
import torch

from keepstep_lightning import ElasticResume
from memory_limit import return_large_blocks
from support import lightning_runs, ranks

WIDTH = 2560
MEGABYTES_IN_A_LAYER = 25


class Big(lightning.LightningModule):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def configure_model(self):
        self.net = torch.nn.Sequential(
            *(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(self.layers))
        )

    def test_step(self, _):
        pass


def growth(path, layers, callbacks):
    """Returns the most that this rank's private memory rises while the checkpoint is being restored."""
    return_large_blocks()
    trainer = lightning_runs.trainer(lightning_runs.strategy("zero3", load_full_weights=True), callbacks)
    connector = trainer._checkpoint_connector
    restore = connector._restore_modules_and_callbacks
    samples = []
    done = threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(harness.megabytes("RssAnon"))

    def sampled(*args):
        samples.append(harness.megabytes("RssAnon"))
        threading.Thread(target=sample).start()
        restore(*args)
        samples.append(harness.megabytes("RssAnon"))
        done.set()

    connector._restore_modules_and_callbacks = sampled
    trainer.test(Big(layers), [0], ckpt_path=path, verbose=False)
    return max(samples) - samples[0]


def save_checkpoint(path, layers):
    weights = {f"net.{index}.weight": torch.ones(WIDTH, WIDTH) for index in range(layers)}
    torch.save({"state_dict": weights, "pytorch-lightning_version": lightning.__version__}, path)


def copies_of_the_file(path, layers, world, callbacks):
    growths = ranks.run(partial(growth, path, layers, callbacks), world, deadline=300)
    return sum(growths) / (MEGABYTES_IN_A_LAYER * layers)


def main():
    print("file     ranks  stock  keepstep   (in copies of the file)")
    for layers in (4, 40):
        with tempfile.NamedTemporaryFile(suffix=".ckpt") as file:
            save_checkpoint(file.name, layers)
            for world in (2, 4):
                stock = copies_of_the_file(file.name, layers, world, [])
                guarded = copies_of_the_file(file.name, layers, world, [ElasticResume()])
                print(
                    f"{MEGABYTES_IN_A_LAYER * layers:4} MB  {world:<7}{stock:<7.2f}{guarded:.2f}", flush=True
                )


if __name__ == "__main__":
    main()
