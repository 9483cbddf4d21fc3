"""Starts real commands under `keepstep run`, in the test's working directory."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from keepstep._commands import hooks
from keepstep._under_run import run_variables
from support import ranks

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "keepstep", "run"]


class Ended(NamedTuple):
    status: int
    output: str


def environment(programs=Path(sys.executable).parent, **variables):
    """The tests turn keepstep off by KEEPSTEP, which a user of `keepstep run` has not set."""
    inherited = {name: value for name, value in os.environ.items() if name != "KEEPSTEP"}
    path = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited["PYTHONPATH"] = os.pathsep.join(path)
    inherited["PATH"] = f"{programs}{os.pathsep}{os.environ['PATH']}"
    return inherited | {name: str(value) for name, value in variables.items()}


@contextmanager
def started(command, variables, cwd=None):
    """Gives a function that waits for the command. All of its processes end with the block."""
    with tempfile.TemporaryFile("w+") as output:
        pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        words = [str(word) for word in command]
        process = subprocess.Popen(words, env=variables, cwd=cwd, start_new_session=True, **pipes)

        def wait(seconds):
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            output.seek(0)
            text = output.read()
            assert process.returncode is not None, f"It hangs:\n{text[-4000:]}"
            return Ended(process.returncode, text)

        try:
            yield wait
        finally:
            # A launcher's workers have sessions of their own, so it is given time to end them.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def call(*command, seconds=600, cwd=None, **variables):
    with started(command, environment(**variables), cwd) as wait:
        return wait(seconds)


def output_of(*command, **variables):
    ended = call(*command, **variables)
    assert ended.status == 0, ended.output[-6000:]
    return ended.output


def own_loop(*case, world=2, prefix=RUN, seconds=ranks.DEADLINE, **variables):
    """Runs a case of `own_loop_job` with no launcher: rank 0 hosts the store, and nothing kills a rank."""
    command = [*prefix, sys.executable, "-m", "support.own_loop_job", *case]
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ranks.free_port(), "WORLD_SIZE": world}
    with ExitStack() as running:
        waits = [
            running.enter_context(started(command, environment(RANK=rank, **variables)))
            for rank in range(world)
        ]
        return [wait(seconds) for wait in waits]


def line(comment):
    """The place in `own_loop_job` of the line that ends in this comment."""
    lines = Path(__file__).with_name("own_loop_job.py").read_text().splitlines()
    (number,) = [number for number, text in enumerate(lines, 1) if text.endswith(f"# {comment}")]
    return f"own_loop_job.py:{number}"


def as_if_under_run(*trainer_modules, **options):
    """Gives a forked rank, which has its imports already, what `keepstep run` gives a new process."""
    del os.environ["KEEPSTEP"]
    os.environ.update(run_variables(options))
    for name in ("torch.distributed.distributed_c10d", *trainer_modules):
        hooks.install(sys.modules[name])
    for name in ("init_process_group", "destroy_process_group"):
        setattr(dist, name, getattr(dist.distributed_c10d, name))


def is_watched():
    return any(thread.name == "keepstep-watch" for thread in threading.enumerate())
