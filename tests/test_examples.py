"""Each example runs. Those with a pretrained model download it, once.

With --full each runs whole, by its command. CI runs accelerate's and Composer's so, and starts each other one
in a fork, the slow ones for a step.
"""

import functools
from pathlib import Path

import lightning
import pytest

from support import commands, ranks

EXAMPLES = Path(__file__).parent.parent / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
ACCELERATE = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
CLI = ["fit", "--config", str(EXAMPLES / "cli.yaml")]
# What comes before and after the file in its command, and what it must print.
COMMANDS = {
    "plain_loop.py": (TORCHRUN, [], "different paths"),
    "accelerate_loop.py": (ACCELERATE, ["--rows=8"], "Redoing the batch in parts of 2"),
    "cli.py": ([], CLI, "`max_steps=20` reached"),
    "sentence_lora.py": (TORCHRUN, [], "train_loss"),
    "sft_lora_zero3.py": (TORCHRUN, ["--headroom", "800"], "Attempts redone"),
    "dpo.py": (TORCHRUN, [], "Redoing the batch in parts of 2"),
    "whisper_layerdrop.py": ([], [], "different paths"),
    "demo.py": ([], [], "as a share of their update: "),
    "composer_resume.py": ([], [], "resuming at the checkpoint's microbatch size"),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.composer if "composer" in name else pytest.mark.current)
        for name in COMMANDS
    ],
)
@pytest.mark.in_ci(name=["accelerate_loop.py", "composer_resume.py"])
def test_by_its_command(name, monkeypatch):
    before, after, expected = COMMANDS[name]
    monkeypatch.delenv("KEEPSTEP")
    if before is ACCELERATE:
        monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
        before = [*before, f"--main_process_port={ranks.free_port()}"]
    # Some examples limit their memory, which a fork of a worker would get round with its free heap.
    assert expected in commands.in_a_new_interpreter(*before, EXAMPLES / name, *after)


def on_forked_ranks(name, *arguments):
    return commands.as_main(EXAMPLES / name, *arguments)


@pytest.mark.current
def test_plain_loop_starts():
    assert ranks.run(lambda: on_forked_ranks("plain_loop.py")["step"]) == [20, 20]


@pytest.mark.current
def test_cli_starts():
    ranks.run(lambda: on_forked_ranks("cli.py", *CLI, "--trainer.enable_checkpointing=true") and None)
    assert list(Path().rglob("*step=20.ckpt"))


@pytest.mark.current
def test_sentence_lora_starts():
    steps = ranks.run(lambda: on_forked_ranks("sentence_lora.py")["trainer"].state.global_step, deadline=300)
    assert steps == [6, 6]


@pytest.mark.current
def test_sft_lora_zero3_starts():
    ranks.run(lambda: on_forked_ranks("sft_lora_zero3.py", "--steps=1", "--length=4") and None, deadline=300)
    assert Path("sft_adapter/adapter_model.safetensors").exists()


@pytest.mark.current
def test_whisper_layerdrop_starts(monkeypatch):
    monkeypatch.setattr(lightning, "Trainer", functools.partial(lightning.Trainer, max_steps=1))
    steps = ranks.run(lambda: on_forked_ranks("whisper_layerdrop.py")["trainer"].global_step, deadline=300)
    assert steps == [1, 1]


@pytest.mark.current
def test_the_demos_guarded_run_starts():
    def case():
        import demo

        demo.STEPS = 1
        return demo.train("zero3", [demo.keepstep()], list(demo.FAULTS), None)

    for losses, _ in ranks.run(case, deadline=300):
        assert len(losses) == 1 and 0 < losses[0] < 10
