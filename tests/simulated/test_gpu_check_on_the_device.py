"""The GPU check takes its CUDA branches, and its oracle notices a wrong result."""

import re
from pathlib import Path

import pytest

from keepstep.loop import Guarded
from support import commands

COMMAND = [Path(__file__).parents[2] / "scripts" / "gpu_check", "--simulated", "--ranks", "2"]
LOOPS = ["plain", "lightning", "transformers"]
ENGINES = ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"]
# CI runs each setting and each kind of fault once. The contract suite has the rest.
IN_CI = {
    ("plain", "fsdp2"): ["fused-optimizer", "gil-held", "save-after-abort"],
    ("plain", "zero3"): ["oom-backward", "oom-head"],
    ("lightning", "ddp"): ["loss-scaler", "dropout", "oom-offload"],
    ("transformers", "fsdp1"): ["bf16-autocast", "resume"],
}


@pytest.mark.parametrize(("loop", "engine"), IN_CI)
def test_some_cases_pass(loop, engine):
    cases = IN_CI[loop, engine]
    output = commands.in_a_fork(*COMMAND, "--loops", loop, "--engines", engine, "--cases", *cases)
    assert "No GPU: 2 ranks on a simulated CUDA device" in output
    assert f"{len(cases)} of {len(cases)} cases ok, 0 skipped" in output


@pytest.mark.full_only
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("loop", LOOPS)
def test_all_cases_pass_or_are_listed_as_skipped(loop, engine):
    output = commands.in_a_new_interpreter(*COMMAND, "--loops", loop, "--engines", engine)
    rows = re.findall(rf"^\| {loop} .*\| ok ", output, re.MULTILINE)
    assert len(rows) > 10 and f"{len(rows)} of {len(rows)} cases ok" in output
    assert ("Skipped:" in output) == (loop != "plain" or engine.startswith("zero"))


def assert_fails_by_its_weights(case):
    with pytest.raises(AssertionError, match=rf"{case} +\| FAILED \| weights off by"):
        commands.in_a_fork(*COMMAND, "--loops", "plain", "--engines", "ddp", "--cases", case)


def test_control_one_lost_sample_shows_even_in_bfloat16(monkeypatch):
    backward = Guarded.backward
    batches = []

    def lose_a_sample_of_the_first_batch(guarded, compute_loss, batch):
        batches.append(batch)
        if len(batches) == 1:
            batch = batch[1:]
        return backward(guarded, compute_loss, batch)

    monkeypatch.setattr(Guarded, "backward", lose_a_sample_of_the_first_batch)
    assert_fails_by_its_weights("bf16-autocast")


def test_control_a_resume_with_other_dropout_masks_shows(monkeypatch):
    monkeypatch.setattr("torch.cuda.set_rng_state", lambda *_, **__: None)
    assert_fails_by_its_weights("resume")
