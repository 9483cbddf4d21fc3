"""Each example runs. Those with a pretrained model download it, once.

With --full each runs whole, by its command. CI starts the slow ones on forked ranks, for a step or two.
"""

import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path

import lightning
import pytest

from support import ranks

EXAMPLES = Path(__file__).parent.parent / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
CLI = ["fit", "--config", str(EXAMPLES / "cli.yaml")]
# What comes before and after the file in its command, and what it must print.
COMMANDS = {
    "plain_loop.py": (TORCHRUN, [], "different paths"),
    "cli.py": ([], CLI, "`max_steps=20` reached"),
    "sentence_lora.py": (TORCHRUN, [], "train_loss"),
    "whisper_layerdrop.py": ([], [], "different paths"),
    "demo.py": ([], [], "Attempts redone: 1."),
    "composer_resume.py": ([], [], "resuming at the checkpoint's microbatch size"),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.composer if "composer" in name else pytest.mark.current)
        for name in COMMANDS
    ],
)
@pytest.mark.in_ci(name=["plain_loop.py", "composer_resume.py"])
def test_by_its_command(name):
    before, after, expected = COMMANDS[name]
    environment = {key: value for key, value in os.environ.items() if key != "KEEPSTEP"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *before, EXAMPLES / name, *after]
    result = subprocess.run(command, env=environment, timeout=600, **pipes)
    assert result.returncode == 0 and expected in result.stdout, result.stdout[-4000:]


def on_forked_ranks(name, *arguments):
    """Only on a rank. Returns the script's variables."""
    sys.argv = [name, *arguments]
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.current
def test_cli_starts():
    ranks.run(lambda: on_forked_ranks("cli.py", *CLI, "--trainer.enable_checkpointing=true") and None)
    assert list(Path().rglob("*step=20.ckpt"))


@pytest.mark.current
def test_sentence_lora_starts():
    steps = ranks.run(lambda: on_forked_ranks("sentence_lora.py")["trainer"].state.global_step, deadline=300)
    assert steps == [6, 6]


@pytest.mark.current
def test_whisper_layerdrop_starts(monkeypatch):
    monkeypatch.setattr(lightning, "Trainer", functools.partial(lightning.Trainer, max_steps=1))
    steps = ranks.run(lambda: on_forked_ranks("whisper_layerdrop.py")["trainer"].global_step, deadline=300)
    assert steps == [1, 1]


@pytest.mark.current
def test_the_demos_guarded_run_starts():
    def case():
        import demo

        demo.STEPS = 2
        return demo.train([demo.KeepStep()], list(demo.FAULTS), None)

    for losses in ranks.run(case, deadline=300):
        assert len(losses) == 2 and all(0 < loss < 10 for loss in losses)
