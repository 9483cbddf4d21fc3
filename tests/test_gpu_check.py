from pathlib import Path

import pytest

COMMAND = Path(__file__).parent.parent / "scripts" / "gpu_check"
CASES = ["oom-forward", "oom-offload", "skipped-layer", "killed-rank"]


@pytest.mark.current
@pytest.mark.parametrize("loop", ["lightning", "transformers"])
@pytest.mark.in_ci(loop=["transformers"])
def test_the_gpu_check_runs_on_gloo_and_says_so(monkeypatch, python, loop):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = python(COMMAND, "--loops", loop, "--engines", "FSDP2", "--cases", *CASES)
    assert "No GPU: 2 gloo ranks" in output and "torch 2." in output
    assert output.count("allocations that failed") == 2 and "4 of 4 cases ok" in output
