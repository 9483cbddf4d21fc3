"""A long, seeded Lightning run with every fault mixed, against one unsharded process.

Two ranks are killed in the middle of an epoch. Three resume from the last checkpoint.
"""

import math
import random

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from keepstep_lightning import KeepStep
from memory_limit import data_size
from support import lightning_runs, ranks, routes, toy

EPOCH = 10  # steps


def slow_sgd(parameters):
    return torch.optim.SGD(list(parameters), lr=0.002, momentum=0.5, weight_decay=0.01)


def length(rank):
    return EPOCH - rank  # so that the epochs are uneven


def has_loss(step, rank):
    return step % EPOCH < length(rank) and random.Random(f"loss {step} {rank}").random() > 0.1


class Soaking(lightning_runs.Module):
    def __init__(self, killed_at=None):
        super().__init__()
        self.net = routes.Skipping(self.fault)
        self.killed_at = killed_at
        self.sizes = []
        self.failures = 0

    def on_train_batch_start(self, *_):
        step = self.global_step
        draw = random.Random(f"fault {self.global_step}")
        if step == self.killed_at and ranks.rank() == 1:
            ranks.die()
        self.failures += self.fault.skip < 0
        self.place = draw.choice(["forward", "backward"]) if step % 7 == 3 else "nowhere"
        vars(self.fault).update(step=step, now=step, block=draw.randrange(3), fired=False, skip=0)
        self.fault.times = draw.choice([1, math.inf])
        self.fault.ranks = (draw.randrange(ranks.world_size()),)
        self.sizes.append(data_size())

    def training_step(self, rows):
        # Half a batch always fits. A fault that ignored the size would use up the remedies in a long run.
        fits = self.fault.times == math.inf and len(rows) <= toy.BATCH // 2
        self.fault.place = "nowhere" if fits else self.place
        x = routes.routed_batch(self.global_step)[rows]
        return toy.error(self(x), x) if has_loss(self.global_step, ranks.rank()) else None

    def configure_optimizers(self):
        return slow_sgd(self.parameters())


def _fit(engine, epochs, killed_at=None, resume=None):
    if engine == "fsdp1":
        lightning_runs.let_fsdp1_save_on_cpu()
    callbacks = [
        KeepStep(auto_microbatch={"grow_after": 2, "weight": "samples"}),
        ModelCheckpoint(".", "soak", enable_version_counter=False, every_n_epochs=epochs // 2),
    ]
    trainer = lightning_runs.trainer(engine, callbacks, max_epochs=epochs, enable_checkpointing=True)
    loader = torch.utils.data.DataLoader([torch.arange(toy.BATCH)] * length(ranks.rank()), batch_size=None)
    trainer.fit(module := Soaking(killed_at), loader, ckpt_path=resume)
    return module.weights, module.sizes[-1] / module.sizes[len(module.sizes) // 2], module.failures


def _reference(engine, steps):
    model = routes.Skipping()
    optimizer = routes.as_engine_would(engine, slow_sgd)(model)
    for step in range(steps):
        batches = [routes.routed_batch(step, r) for r in range(2 + (step >= steps // 2)) if has_loss(step, r)]
        for x in batches:
            (toy.error(model(x), x) / len(batches)).backward()
        if batches:
            optimizer.step()
            optimizer.zero_grad()
    return {f"net.{name}": parameter.detach() for name, parameter in model.named_parameters()}


def soak(engine, steps):
    """The largest error of a weight, memory's growth in the last quarter, and the last half's OOMs."""
    limits = {"deadline": ranks.DEADLINE + steps, "grace": 15}
    survivor, _ = ranks.outcomes(lambda: _fit(engine, steps // EPOCH, killed_at=steps // 2 + 4), **limits)
    assert "Rank 1 died" in survivor.error, survivor
    results = ranks.run(lambda: _fit(engine, steps // EPOCH, resume="soak.ckpt"), 3, **limits)
    expected = _reference(engine, steps)
    weights, growths, failures = zip(*results, strict=True)
    errors = [(found[name] - expected[name]).abs().max() for found in weights for name in expected]
    return float(torch.stack(errors).max()), max(growths), sum(failures)
