"""Counts how often SIGTERM at a random moment ends in a clean stop, with the right weights saved."""

import argparse
import contextlib
import os
import random
import signal
import tempfile
import threading

import harness  # noqa: F401
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from keepstep_lightning import KeepStep
from support import engines, lightning_runs, ranks, toy

BATCHES = 10
SECONDS_OF_TRAINING = 0.5
SECONDS_BETWEEN_RANKS = 0.05


class Job(lightning_runs.Module):
    def __init__(self, delay=None):
        super().__init__()
        self.delay = delay

    def on_train_start(self):
        if self.delay is not None:
            threading.Timer(self.delay, os.kill, [os.getpid(), signal.SIGTERM]).start()

    def validation_step(self, x):
        self.log("error", toy.error(self(x), x), sync_dist=True)


def preempted(engine, callbacks, delays):
    """Returns the step at which the job stopped, and the weights in its checkpoint."""
    # The later rank's signal may come when `fit` is over, and must not kill it then.
    signal.signal(signal.SIGTERM, lambda *_: None)
    saving = OnExceptionCheckpoint(".")
    trainer = lightning_runs.trainer(engine, [saving, *callbacks], max_epochs=-1, enable_checkpointing=True)
    with contextlib.suppress(SIGTERMException):
        trainer.fit(Job(delays[ranks.rank()]), toy.loader(BATCHES), toy.loader(3))
    loading = lightning_runs.trainer(engine, max_steps=0, max_epochs=-1)
    job = Job()
    loading.fit(job, toy.loader(BATCHES), ckpt_path=saving.ckpt_path)
    return loading.global_step, engines.full_weights(job)


def is_clean(engine, callbacks, seed):
    chance = random.Random(seed)
    moment = chance.uniform(0, SECONDS_OF_TRAINING)
    delays = [moment + chance.uniform(0, SECONDS_BETWEEN_RANKS) for _ in range(2)]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        outcomes = ranks.outcomes(lambda: preempted(engine, callbacks, delays), deadline=10, grace=1)
        os.chdir("/")
    if any(outcome.status != "ok" for outcome in outcomes):
        return False
    step, weights = outcomes[0].value
    expected = toy.reference(step, data=lambda step, rank: toy.batch(step % BATCHES, rank))
    return all(torch.allclose(weights[f"net.{name}"], expected[name], atol=1e-5) for name in expected)


def clean_stops(engine, callbacks, runs):
    return sum(is_clean(engine, callbacks, seed) for seed in range(runs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=["ddp"])
    parser.add_argument("--runs", type=int, default=50)
    options = parser.parse_args()
    print(f"Clean stops in {options.runs} runs\nengine  Lightning alone  KeepStep()")
    for engine in options.engines:
        bare = clean_stops(engine, [], options.runs)
        guarded = clean_stops(engine, [KeepStep()], options.runs)
        print(f"{engine:8}{bare:<17}{guarded}", flush=True)


if __name__ == "__main__":
    main()
