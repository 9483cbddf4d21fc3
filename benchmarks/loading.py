"""Private host memory, summed over a node's ranks, while ZeRO-3 loads one file of full weights."""

import tempfile
import threading

import harness
import lightning
import torch

from keepstep_lightning import ElasticResume
from memory_limit import return_large_blocks
from support import lightning_runs, ranks

WIDTH = 2560  # 25 MB a layer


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
    """The most that this rank's private memory rises while the checkpoint is being restored."""
    return_large_blocks()
    trainer = lightning_runs.trainer(lightning_runs.strategy("zero3", load_full_weights=True), callbacks)
    connector, samples, done = trainer._checkpoint_connector, [], threading.Event()
    restore = connector._restore_modules_and_callbacks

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


if __name__ == "__main__":
    print("file     ranks  stock  keepstep   (in copies of the file)")
    for layers in (4, 40):
        with tempfile.NamedTemporaryFile(suffix=".ckpt") as file:
            weights = {f"net.{index}.weight": torch.ones(WIDTH, WIDTH) for index in range(layers)}
            torch.save({"state_dict": weights, "pytorch-lightning_version": lightning.__version__}, file.name)
            del weights
            for world in (2, 4):
                runs = [lambda c=c, n=layers: growth(file.name, n, c) for c in ([], [ElasticResume()])]
                stock, ours = (sum(ranks.run(run, world, deadline=300)) / (25 * layers) for run in runs)
                print(f"{25 * layers:4} MB  {world:<7}{stock:<7.2f}{ours:.2f}", flush=True)
