from pathlib import Path

import pytest

COMMAND = Path(__file__).parent.parent / "scripts" / "gpu_check"


@pytest.mark.current
def test_the_gpu_check_runs_each_case_on_gloo_and_says_so(monkeypatch, python):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = python(COMMAND, "--loops", "lightning", "--engines", "FSDP2")
    assert "No GPU: 2 gloo ranks" in output and "torch 2." in output
    assert output.count("allocations that failed: 1") == 2 and "8 of 8 cases ok" in output
