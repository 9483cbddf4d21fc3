"""Each example starts as its first lines say. Those with a pretrained model download it, once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def output_of(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "KEEPSTEP"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run([sys.executable, *arguments], env=environment, timeout=600, **pipes)
    assert result.returncode == 0, result.stdout[-4000:]
    return result.stdout


@pytest.mark.current
def test_plain_loop():
    output = output_of(*TORCHRUN, EXAMPLES / "plain_loop.py")
    assert "step 20" in output and "different paths" in output


@pytest.mark.current
def test_cli():
    assert "stopped" in output_of(EXAMPLES / "cli.py", "fit", "--config", EXAMPLES / "cli.yaml")


@pytest.mark.composer
def test_composer_resume():
    assert "resuming at the checkpoint's microbatch size" in output_of(EXAMPLES / "composer_resume.py")


@pytest.mark.current
def test_sentence_lora():
    assert "train_loss" in output_of(*TORCHRUN, EXAMPLES / "sentence_lora.py")


@pytest.mark.current
def test_whisper_layerdrop():
    assert "different paths" in output_of(EXAMPLES / "whisper_layerdrop.py")


@pytest.mark.current
def test_demo():
    assert "Attempts redone: 1." in output_of(EXAMPLES / "demo.py")
