"""Runs a function on forked gloo ranks, with a deadline."""

import contextlib
import ctypes
import faulthandler
import importlib
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Outcome:
    status: str  # "ok", "error", "hang" or "abort"
    value: object = None
    error: str = ""  # "Type: message"
    output: str = ""


DEADLINE = float(os.environ.get("TEST_DEADLINE", 120))
_PR_SET_PDEATHSIG = 1
_PLACE = {"rank": 0, "world": 1}  # Lightning removes WORLD_SIZE from the environment after a fit


def rank():
    return _PLACE["rank"]


def world_size():
    return _PLACE["world"]


def take_place(index, world):
    _PLACE.update(rank=index, world=world)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _connect_promptly():
    """A rank that finds the store not yet listening would back off for about half a second."""
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    create = rendezvous._create_c10d_store

    def create_when_listening(host, port, *arguments, **options):
        for _ in range(200):
            with contextlib.suppress(OSError), socket.create_connection((host, port)):
                break
            time.sleep(0.005)
        return create(host, port, *arguments, **options)

    rendezvous._create_c10d_store = create_when_listening


def _end_with_the_parent():
    """A rank never exits by itself, so it would outlive a pytest that is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _rank_main(function, index, world, port, folder):
    _end_with_the_parent()
    take_place(index, world)
    if index:
        _connect_promptly()
    for name, value in {
        **dict.fromkeys(["RANK", "LOCAL_RANK"], index),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], world),
        "NODE_RANK": 0,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }.items():
        os.environ[name] = str(value)
    with open(folder / f"output{index}", "w", buffering=1) as output:
        sys.stdout = sys.stderr = output
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        faulthandler.enable(output)
        faulthandler.register(signal.SIGUSR1, output)
        try:
            result = pickle.dumps(Outcome("ok", function()))
        except BaseException as error:
            traceback.print_exc(limit=-40)
            result = pickle.dumps(Outcome("error", error=f"{type(error).__name__}: {error}"))
        (folder / f"partial{index}").write_bytes(result)
        (folder / f"partial{index}").rename(folder / f"result{index}")
        while True:  # a rank that exits would turn its peer's hang into a connection error
            time.sleep(60)


def outcomes(function, world=2, deadline=DEADLINE, grace=5, stalls_after=None):
    """What each rank did. Once a rank has failed, or made the file `stalls_after`, `grace` s remain."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        port = free_port()
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=_rank_main, args=(function, i, world, port, folder)) for i in range(world)
        ]
        results = {}
        end = time.monotonic() + deadline
        try:
            for process in ranks:
                process.start()
            while len(results) < world and time.monotonic() < end:
                time.sleep(0.01)
                if stalls_after and stalls_after.exists():
                    end = min(end, time.monotonic() + grace)
                for index in set(range(world)) - set(results):
                    if (folder / f"result{index}").exists():
                        results[index] = pickle.loads((folder / f"result{index}").read_bytes())
                    elif not ranks[index].is_alive():
                        results[index] = Outcome("abort")
                    if index in results and results[index].status != "ok":
                        end = min(end, time.monotonic() + grace)
            for index in set(range(world)) - set(results):
                results[index] = Outcome("hang")
                with contextlib.suppress(ProcessLookupError):
                    os.kill(ranks[index].pid, signal.SIGUSR1)
                time.sleep(0.2)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.join()
        for index, outcome in results.items():
            outcome.output = (folder / f"output{index}").read_text()
        return [results[index] for index in range(world)]


def run(function, world=2, **limits):
    """Each rank's return value. Fails unless all ranks finish."""
    results = outcomes(function, world, **limits)
    if any(outcome.status != "ok" for outcome in results):
        report = [f"--- rank {i}: {o.status} {o.error}\n{o.output[-7000:]}" for i, o in enumerate(results)]
        raise AssertionError("\n".join(report))
    return [outcome.value for outcome in results]


def errors(function, world=2, **limits):
    """Each rank's error. Fails unless all ranks raise."""
    results = outcomes(function, world, **limits)
    assert all(o.status == "error" for o in results), [(o.status, o.error, o.output[-3000:]) for o in results]
    return [outcome.error for outcome in results]
