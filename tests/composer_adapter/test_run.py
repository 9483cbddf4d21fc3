"""A Composer script with no callback of keepstep's, under `keepstep run`."""

import sys

import pytest
import torch

from keepstep_composer import KeepStep
from support import composer_runs, launches, ranks, toy

SCRIPT = """
from support import composer_runs
composer_runs.trainer("single", steps=2, device_train_microbatch_size=4).fit()
"""


@pytest.mark.parametrize("has_own", [False, True])
def test_it_gets_one_callback_and_recovers(has_own):
    def job():
        launches.as_if_under_run("composer.trainer.trainer")
        model = composer_runs.Model(toy.Fault("backward", 2))
        trainer = composer_runs.trainer("fsdp2", [KeepStep()] * has_own, model)
        trainer.fit()
        assert sum(isinstance(callback, KeepStep) for callback in trainer.state.callbacks) == 1
        assert launches.is_watched() and model.fault.fired == (ranks.rank() == 1)
        return composer_runs.weights(trainer)

    for weights in ranks.run(job):
        torch.testing.assert_close(weights, composer_runs.reference())


def test_by_the_real_command():
    script = f"import sys; sys.path.append({str(launches.ROOT / 'examples')!r}){SCRIPT}"
    output = launches.output_of(*launches.RUN, sys.executable, "-c", script, KEEPSTEP="SyncHooks,HangReport")
    assert output.count("keepstep is on, with HangReport, SyncHooks.") == 1, output
