"""Runs a function on forked ranks, with a deadline, and tells how each ended."""

import faulthandler
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple


class Outcome(NamedTuple):
    status: str  # "ok", "error", "hang" or "died"
    value: object = None
    error: str = ""  # "Type: message"
    output: str = ""


def rank():
    return int(os.environ["RANK"])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_ranks(function, world, seconds):
    """Returns each rank's outcome. No rank outlives the call."""
    fork = multiprocessing.get_context("fork")
    port = _free_port()
    with tempfile.TemporaryDirectory() as name:
        files = [Path(name, str(index)) for index in range(world)]
        ranks = [
            fork.Process(target=_rank_main, args=(function, index, world, port, files[index]))
            for index in range(world)
        ]
        try:
            for process in ranks:
                process.start()
            end = time.monotonic() + seconds
            while time.monotonic() < end and any(map(_is_running, ranks, files)):
                time.sleep(0.01)
            return list(map(_outcome, ranks, files))
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join()


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _is_running(process, file):
    return process.is_alive() and not file.with_suffix(".result").exists()


def _outcome(process, file):
    if file.with_suffix(".result").exists():
        outcome = pickle.loads(file.with_suffix(".result").read_bytes())
    elif process.is_alive():
        outcome = Outcome("hang")
        os.kill(process.pid, signal.SIGUSR1)  # The rank then writes its stacks to its output.
        time.sleep(0.2)
    else:
        outcome = Outcome("died")
    return outcome._replace(output=file.with_suffix(".output").read_text(errors="replace"))


def _rank_main(function, index, world, port, file):
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), NODE_RANK="0")
    os.environ.update(WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world), LOCAL_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with open(file.with_suffix(".output"), "w", buffering=1) as output:
        sys.stdout = output
        sys.stderr = output
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        faulthandler.enable(output)
        faulthandler.register(signal.SIGUSR1, output)
        try:
            outcome = Outcome("ok", function())
        except BaseException as error:
            traceback.print_exc(limit=-40)
            outcome = Outcome("error", error=f"{type(error).__name__}: {error}")
        file.write_bytes(pickle.dumps(outcome))
        file.rename(file.with_suffix(".result"))
        # A rank that exits would turn its peer's hang into a connection error, so it stays until it is
        # killed, or until the check itself has been.
        multiprocessing.parent_process().join()
        os._exit(1)
