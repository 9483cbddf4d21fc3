"""The jobs whose checkpoints lie in `tests/released`. Each finds a microbatch size of 4 in its first epoch.

`python -m support.released_jobs FOLDER lightning|composer` writes them, with a release on PYTHONPATH.
"""

import os
import pickle
import sys
from pathlib import Path

import torch

from support import ranks, toy


class Remembering:
    """A stateful loader. Rank 1 has the longer epoch."""

    def __init__(self):
        self.place = 0

    def __len__(self):
        return 1 + 3 * ranks.rank()

    def __iter__(self):
        while self.place < len(self):
            self.place += 1
            yield toy.batch(self.place - 1)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def with_lightning(engine, steps, resume=None, save=None):
    """Under DDP a frozen table regrows, and the loaders are uneven. Returns the module and what it saw."""
    from keepstep_lightning import KeepStep
    from support import lightning_runs

    class Module(lightning_runs.Module):
        def on_train_start(self):
            self.rows = [len(each.table) for each in self.modules() if isinstance(each, toy.Positions)]

    module, sizes = Module(None if resume else toy.Fault("forward", 0)), []
    module.net.register_forward_pre_hook(
        lambda _, inputs: sizes.extend([len(inputs[0])] * torch.is_grad_enabled())
    )
    if engine == "ddp":
        toy.with_positions(module.net)
    trainer = lightning_runs.trainer(engine, [KeepStep()], max_steps=steps)
    if save:
        module.on_train_batch_end = lambda *_: trainer.global_step == steps and trainer.save_checkpoint(save)
    trainer.fit(module, Remembering() if engine == "ddp" else toy.loader(4), ckpt_path=resume)
    return module.weights, sizes, module.rows


def with_composer(steps, **options):
    from keepstep_composer import KeepStep
    from support import composer_runs

    model = composer_runs.Model(toy.Fault("forward", 0))
    trainer = composer_runs.trainer("fsdp1", [KeepStep()], model, steps, **options)
    trainer.fit()
    return composer_runs.weights(trainer), trainer.state.device_train_microbatch_size


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    os.environ["KEEPSTEP"] = "off"
    torch.set_num_threads(1)
    if sys.argv[2] == "composer":
        files = {"save_folder": ".", "save_filename": "composer.pt", "save_latest_filename": None}
        ranks.run(lambda: with_composer(2, save_interval="2ba", **files))
    else:
        __import__("on_cpu").import_deepspeed()
        ranks.run(lambda: with_lightning("ddp", 2, save="ddp.ckpt"))
        ranks.run(lambda: with_lightning("zero2", 2, save="zero2"))
        next(Path("zero2").glob("*.py")).unlink()  # DeepSpeed's own script
        callback = __import__("keepstep_lightning").KeepStep(train_mode={"keep_eval": "net.head"})
        Path("callback.pickle").write_bytes(pickle.dumps(callback))
