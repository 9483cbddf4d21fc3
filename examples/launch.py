"""Starts the ranks of an example on this machine, and tells how each ended."""

import math
import multiprocessing
import os
import queue
import socket
import time
from typing import NamedTuple

import torch

ON_GPUS = torch.cuda.device_count() >= 2


class Ending(NamedTuple):
    finished: bool
    result: object  # This is what the function has returned, or else the reason why it has not.


def launch(function, *arguments, world=2, patience=5, limit=math.inf):
    """Runs the function on each rank, and returns their endings.

    After a failure, peers get `patience` seconds. A job that outlasts `limit` seconds counts as hanging.
    """
    # A process that has started CUDA cannot be forked.
    context = multiprocessing.get_context("spawn" if ON_GPUS else "fork")
    reports = context.Queue()
    port = _free_port()
    ranks = [
        context.Process(target=_rank_main, args=(function, arguments, rank, world, port, reports))
        for rank in range(world)
    ]
    deadline = time.monotonic() + limit
    try:
        for process in ranks:
            process.start()
        endings = _wait_for(ranks, reports, deadline, patience)
    finally:
        for process in ranks:
            process.kill()
            process.join()
    return [endings.get(rank, Ending(False, "hangs, with no message")) for rank in range(world)]


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _wait_for(ranks, reports, deadline, patience):
    endings = {}
    while len(endings) < len(ranks) and time.monotonic() < deadline:
        try:
            rank, ending = reports.get(timeout=0.2)
            endings[rank] = ending
        except queue.Empty:
            for rank, process in enumerate(ranks):
                if not process.is_alive():
                    endings.setdefault(rank, Ending(False, f"aborted with exit code {process.exitcode}"))
        if not all(ending.finished for ending in endings.values()):
            deadline = min(deadline, time.monotonic() + patience)
    return endings


def _rank_main(function, arguments, rank, world, port, reports):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0")
    os.environ.update(WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world), LOCAL_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(max(1, multiprocessing.cpu_count() // world))
    try:
        ending = Ending(True, function(*arguments))
    except Exception as error:
        ending = Ending(False, f"{type(error).__name__}: {error}")
    reports.put((rank, ending))
    # A rank that exits would turn its peer's hang into a connection error, so it stays until it is killed.
    time.sleep(3600)
