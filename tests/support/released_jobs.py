"""The jobs whose checkpoints lie in `tests/released`.

Those without `noise` in their name run out of memory in their first batch.

`python -m support.released_jobs FOLDER lightning|composer` writes them, with a release on PYTHONPATH.
"""

import os
import pickle
import shutil
import sys
from pathlib import Path

import torch

from support import engines, noisy_data, ranks, toy

NOISY_KINDS = ["shuffled", "stream", "stateful_stream"]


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

    module = Module(None if resume else toy.Fault("forward", 0))
    sizes = []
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


def with_noise_under_lightning(kind, resume=None, save=None):
    """Dropout and random transforms. It saves in the middle of its second epoch."""
    from lightning.pytorch.callbacks import LambdaCallback

    from keepstep_lightning import KeepStep
    from support import lightning_runs

    def save_once(trainer, *_):
        if save and trainer.global_step == 8:
            trainer.save_checkpoint(save)

    module = lightning_runs.Module()
    module.net = noisy_data.net()
    os.environ.pop("PL_GLOBAL_SEED", None)  # with which Lightning would seed the ranks anew
    noisy_data.seed(100 * bool(resume))
    callbacks = [
        LambdaCallback(on_train_batch_end=save_once),
        KeepStep(exact_resume=noisy_data.declaration(kind)),
    ]
    trainer = lightning_runs.trainer("ddp", callbacks, max_epochs=3)
    trainer.fit(module, noisy_data.loader(kind), ckpt_path=resume)
    return module.weights


def with_noise_under_transformers(resume=None, save=None):
    """Dropout, and a worker that masks tokens. It saves after 5 of an epoch's 8 steps."""
    import transformers

    from keepstep_transformers import KeepStep
    from support import transformers_runs as runs

    def masking(rows):
        batch = transformers.default_data_collator(rows)
        return batch | {"input_ids": batch["input_ids"].masked_fill(torch.rand(4, 10) < 0.2, 1)}

    options = {"max_steps": 9, "dataloader_num_workers": 1}
    if save:
        options |= {"output_dir": save, "save_strategy": "steps", "save_steps": 5}
    trainer = runs.trainer("ddp", [KeepStep()], lambda: runs.language_model(attention_dropout=0.2), **options)
    trainer.data_collator = masking
    noisy_data.seed(100 * bool(resume))
    trainer.train(resume)
    return runs.weights(trainer)


def with_noise_in_a_plain_loop(resume=None, save=None):
    """Only its sampler knows the epoch's number. It saves in the middle of its second epoch."""
    from keepstep.loop import Guarded

    model, optimizer = engines.wrap("ddp", noisy_data.net())
    loader = noisy_data.loader("distributed")
    noisy_data.seed(100 * bool(resume))
    with Guarded(model, optimizer) as guarded:
        owners = [model, optimizer, guarded]
        first_epoch = 0
        if resume:
            first_epoch, *states = torch.load(resume, weights_only=True)
            for owner, state in zip(owners, states, strict=True):
                owner.load_state_dict(state)
        for epoch in range(first_epoch, 3):
            loader.sampler.set_epoch(epoch)
            for index, batch in enumerate(guarded.batches(loader)):
                guarded.backward(lambda x: toy.error(model(x), x), batch)
                guarded.step()
                if save and (epoch, index) == (1, 2):
                    states = [owner.state_dict() for owner in owners]
                    if ranks.rank() == 0:
                        torch.save([epoch, *states], save)
    return engines.full_weights(model)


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
        for script in Path("zero2").glob("*.py"):  # DeepSpeed's own
            script.unlink()
        for kind in NOISY_KINDS:
            ranks.run(lambda kind=kind: with_noise_under_lightning(kind, save=f"{kind}.ckpt"))
        ranks.run(lambda: with_noise_in_a_plain_loop(save="plain_loop.pt"))
        ranks.run(lambda: with_noise_under_transformers(save="transformers"))
        shutil.rmtree("transformers/checkpoint-9")
        Path("transformers/checkpoint-5/training_args.bin").unlink()  # which a resume does not read
        callback = __import__("keepstep_lightning").KeepStep(train_mode={"keep_eval": "net.head"})
        Path("callback.pickle").write_bytes(pickle.dumps(callback))
