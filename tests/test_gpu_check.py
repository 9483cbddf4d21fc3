"""The GPU check on gloo. tests/simulated runs it on the simulated device."""

import shutil
import sys
from pathlib import Path

import pytest

from support import commands

ROOT = Path(__file__).parent.parent
COMMAND = ROOT / "scripts" / "gpu_check"
CASES = ["oom-forward", "oom-offload", "skipped-layer", "killed-rank"]

pytestmark = pytest.mark.current


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("loop", ["lightning", "transformers"])
@pytest.mark.in_ci(loop=["transformers"])
def test_it_runs_on_gloo_and_says_so(python, loop):
    output = python(COMMAND, "--loops", loop, "--engines", "FSDP2", "--cases", *CASES, "loss-scaler")
    assert "No GPU: 2 gloo ranks" in output and "torch 2." in output
    assert output.count("allocations that failed") == 2
    assert f"- {loop} / fsdp2 / loss-scaler: The trainers use no loss scaler on the CPU." in output
    assert "4 of 4 cases ok, 1 skipped" in output


def test_it_lists_a_loop_that_cannot_be_loaded(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", None)
    arguments = ["--engines", "ddp", "--cases", "healthy", "--loops", "lightning"]
    output = commands.in_a_fork(COMMAND, *arguments, "plain")
    assert "- lightning / ddp / healthy: It cannot be loaded. ModuleNotFoundError" in output
    assert "1 of 1 cases ok, 1 skipped" in output
    with pytest.raises(AssertionError, match="Nothing was checked"):
        commands.in_a_fork(COMMAND, *arguments)


def test_it_needs_nothing_of_the_tests_and_no_trainer():
    for folder in ("scripts", "examples", "plugins"):
        shutil.copytree(ROOT / folder, folder)
    for name in ("lightning", "transformers"):
        # The script's own folder is searched first, so this hides the installed package.
        Path("scripts", "gpu_check", f"{name}.py").write_text("raise ModuleNotFoundError")
    output = commands.in_a_new_interpreter(
        "scripts/gpu_check", "--loops", "plain", "--engines", "ddp", "--cases", "healthy"
    )
    assert "1 of 1 cases ok" in output
