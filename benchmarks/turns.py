"""Runs several two-rank jobs side by side, one training step at a time, so that all see the same machine."""

import multiprocessing
import random
import time
from typing import NamedTuple

import harness
import torch.distributed as dist

from keepstep._distributed import coordinator
from support import ranks

WARM_UP = 5


class Step(NamedTuple):
    wall: float
    cpu: float  # of all the rank's threads
    collectives: int  # and votes


def _counters():
    groups = dist.distributed_c10d._world.pg_map
    collectives = sum(group._get_sequence_number_for_group() for group in groups)
    votes = sum(each.coordinator.log.vote.account.count for each in coordinator._open)
    return time.perf_counter(), time.process_time(), collectives + votes


class Turns:
    """Made before the jobs are forked. Each calls `next` at one point of its loop, `steps` times."""

    def __init__(self, jobs, rounds):
        self.steps = WARM_UP + rounds + 2  # in the last two, other jobs may be shutting down
        fork, draw = multiprocessing.get_context("fork"), random.Random(0)
        self._order = [job for _ in range(self.steps) for job in draw.sample(range(jobs), jobs)]
        self._go = [fork.Semaphore(2 * (job == self._order[0])) for job in range(jobs)]
        self._together = [fork.Barrier(2) for _ in range(jobs)]
        self._job = self._start = None
        self._turn, self._timed = -1, []

    def next(self):
        """Ends this job's step, and returns when it may start another."""
        if self._start:
            self._timed.append(
                Step(*(now - then for now, then in zip(_counters(), self._start, strict=True)))
            )
            self._together[self._job].wait()
            self._go[self._order[self._turn + 1]].release()
        if len(self._timed) < self.steps - 1:
            self._turn = self._order.index(self._job, self._turn + 1)
            self._go[self._job].acquire()
            self._together[self._job].wait()
            self._start = _counters()

    def run(self, jobs):
        """For each job, the steps of its rank 0. A job is a function of these turns."""

        def on_rank(index):
            self._job = index
            harness.keep_freed_memory()
            jobs[index](self)
            return self._timed[WARM_UP:-1]

        return ranks.run(
            lambda: harness.on_ranks(on_rank, ranks.rank()), len(jobs), deadline=harness.DEADLINE
        )
