"""`keepstep run` as a command: what it passes on, and what it does to a process that trains nothing."""

import json
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.launches import RUN, call, output_of

STATE = "import json, sys; print(json.dumps([sorted(sys.modules), sys.path]))"


@pytest.mark.parametrize("run", [RUN, ["keepstep", "run"], [*RUN, "--"], [*RUN, *RUN]], ids=range(4))
def test_arguments_and_exit_status_pass_through(run):
    arguments = ["--config", "theirs.yaml", "-h", "--", "two words", ""]
    ended = call(*run, sys.executable, "-c", "import sys; print(sys.argv[1:]); sys.exit(7)", *arguments)
    assert ended == (7, f"{arguments}\n")


def test_a_signal_reaches_the_command():
    script = "trap 'exit 5' USR1; echo ready; while true; do sleep 0.05; done"
    with subprocess.Popen([*RUN, "sh", "-c", script], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(signal.SIGUSR1)
        assert process.wait(30) == 5


@pytest.mark.parametrize("name", ["TERM", "PIPE"])
def test_a_death_by_a_signal_stays_one(name):
    assert call(*RUN, "sh", "-c", f"kill -{name} $$").status == -signal.Signals[f"SIG{name}"]


@pytest.mark.parametrize("inherited", ["", "somewhere"])
def test_a_process_that_trains_nothing_has_the_same_modules_and_path(inherited):
    bare = json.loads(output_of(sys.executable, "-c", STATE, PYTHONPATH=inherited))
    assert json.loads(output_of(*RUN, sys.executable, "-c", STATE, PYTHONPATH=inherited)) == bare


def test_the_command_itself_imports_no_torch():
    Path("keepstep.toml").write_text("lockstep = false")
    imports = output_of(sys.executable, "-X", "importtime", *RUN[1:], "--config", "keepstep.toml", "true")
    assert "keepstep._config" in imports and " torch" not in imports


def test_an_existing_sitecustomize_runs_once_and_keeps_its_name():
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('own')\nVALUE = 3\n")
    script = f"{sys.executable} -c 'import sitecustomize; print(sitecustomize.VALUE)'"
    # The command `keepstep` is a Python process too.
    assert output_of(*RUN, "sh", "-c", script, PYTHONPATH="own").split() == ["own", "own", "3"]


def test_an_error_in_an_existing_sitecustomize_is_shown_as_ever():
    Path("sitecustomize.py").write_text("import missing_module\n")
    output = output_of(*RUN, sys.executable, "-c", "print('ran')", PYTHONPATH=os.getcwd())
    assert output.count("No module named 'missing_module'") == 2 and output.endswith("ran\n")


def test_a_python_without_keepstep_says_so_once_and_goes_on():
    venv.create("other")
    Path("transformers").mkdir()
    Path("transformers/trainer.py").write_text("class Trainer: ...\n")
    script = "import transformers.trainer as module; print(module.Trainer.__name__)"
    python = Path("other/bin/python").absolute()
    output = output_of("keepstep", "run", python, "-c", script, PYTHONPATH="")
    assert (
        output
        == f"keepstep is off in {python}, which cannot import it: No module named 'keepstep'\nTrainer\n"
    )


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ([], 2, "give a command"),
        (["torchrunn"], 127, "cannot run 'torchrunn': No such file"),
        (["train.py"], 127, "write: keepstep run python train.py"),
        (["./train.py"], 126, "Permission denied. For a script"),
        (["GPUS=2", "true"], 127, "Set a variable before the command"),
        (["--config", "missing.toml", "true"], 2, "cannot read missing.toml: No such file"),
    ],
)
def test_a_command_that_cannot_start(command, status, message):
    Path("train.py").touch()
    ended = call(*RUN, *command)
    assert ended.status == status and message in ended.output and "Traceback" not in ended.output
