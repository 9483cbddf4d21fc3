"""Starts the ranks of an example on this machine, and tells how each ended."""

import multiprocessing
import os
import queue
import socket
import time

import torch

ON_GPUS = torch.cuda.device_count() >= 2


def _rank_main(function, arguments, rank, world, port, endings):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_SIZE=str(world))
    os.environ.update(
        LOCAL_WORLD_SIZE=str(world), NODE_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // world))
    try:
        endings.put((rank, True, function(*arguments)))
    except Exception as error:
        endings.put((rank, False, f"{type(error).__name__}: {error}"))
    time.sleep(3600)  # stays, so that a peer's hang shows as a hang


def launch(function, *arguments, world=2, patience=5, limit=None):
    """Returns (finished, result or reason) for each rank.

    After a failure, peers get `patience` seconds. A job that outlasts `limit` seconds counts as hanging.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("spawn" if ON_GPUS else "fork")
    endings, ended, deadline = context.Queue(), {}, time.monotonic() + (limit or float("inf"))
    jobs = [(function, arguments, rank, world, port, endings) for rank in range(world)]
    ranks = [context.Process(target=_rank_main, args=job) for job in jobs]
    try:
        for process in ranks:
            process.start()
        while len(ended) < world and time.monotonic() < deadline:
            try:
                rank, finished, result = endings.get(timeout=0.2)
                ended[rank] = finished, result
            except queue.Empty:
                for rank, process in enumerate(ranks):
                    if not process.is_alive():
                        ended.setdefault(rank, (False, f"aborted with exit code {process.exitcode}"))
            if not all(finished for finished, _ in ended.values()):
                deadline = min(deadline, time.monotonic() + patience)
    finally:
        for process in ranks:
            process.kill()
            process.join()
    return [ended.get(rank, (False, "hangs, with no message")) for rank in range(world)]
