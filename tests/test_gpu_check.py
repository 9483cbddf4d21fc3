import os
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = [sys.executable, Path(__file__).parent.parent / "scripts" / "gpu_check"]


@pytest.mark.current
def test_the_gpu_check_runs_each_case_on_gloo_and_says_so():
    short = ["--loops", "lightning", "--engines", "FSDP2"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([*COMMAND, *short], capture_output=True, text=True, env=hidden)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "No GPU: 2 gloo ranks" in result.stdout and "torch 2." in result.stdout
    assert result.stdout.count("allocations that failed: 1") == 2 and "6 of 6 cases ok" in result.stdout
