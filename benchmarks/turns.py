"""Runs several two-rank jobs side by side, one training step at a time, so that all see the same machine."""

import multiprocessing
import random
import time
from typing import NamedTuple

import harness
import torch.distributed as dist

from keepstep._distributed import connection
from support import ranks

RANKS = 2
WARM_UP = 5


class Cost(NamedTuple):
    wall: float
    cpu: float  # It includes all of the rank's threads.
    collectives: int  # Each of keepstep's votes counts as one.

    def since(self, start):
        return Cost(self.wall - start.wall, self.cpu - start.cpu, self.collectives - start.collectives)


def _counters():
    groups = dist.distributed_c10d._world.pg_map
    collectives = sum(group._get_sequence_number_for_group() for group in groups)
    votes = sum(each.coordinator.log.vote_count() for each in connection._open)
    return Cost(time.perf_counter(), time.process_time(), collectives + votes)


class Turns:
    """Lets the jobs make their steps one at a time, in an order that is shuffled in each round.

    It must be made before the jobs are forked. Each job calls `next` at one point of its loop, `steps` times.
    """

    def __init__(self, jobs, rounds):
        # The last two steps are not timed, because other jobs may be shutting down.
        self.steps = WARM_UP + rounds + 2
        shuffler = random.Random(0)
        self._order = []
        for _ in range(self.steps):
            self._order += shuffler.sample(range(jobs), jobs)

        fork = multiprocessing.get_context("fork")
        # Each rank of a job takes one permit to start a step, and each gives one to the job that is next.
        self._permits = [fork.Semaphore(0) for _ in range(jobs)]
        for _ in range(RANKS):
            self._permits[self._order[0]].release()
        self._barriers = [fork.Barrier(RANKS) for _ in range(jobs)]

        # From here on, each forked rank has its own values.
        self._job = None
        self._turn = -1
        self._start = None
        self._timed = []

    def next(self):
        """Ends this job's step, and returns when it may start another."""
        if self._start is not None:
            self._timed.append(_counters().since(self._start))
            self._barriers[self._job].wait()
            self._permits[self._order[self._turn + 1]].release()
        if len(self._timed) < self.steps - 1:
            self._turn = self._order.index(self._job, self._turn + 1)
            self._permits[self._job].acquire()
            self._barriers[self._job].wait()
            self._start = _counters()

    def run(self, jobs):
        """Returns the cost of each step on rank 0 of each job. A job is a function that takes this object."""

        def on_rank(index):
            self._job = index
            harness.keep_freed_memory()
            jobs[index](self)
            return self._timed[WARM_UP:-1]

        def start_job():
            # `ranks.run` forks one process for each job here, and that forks the job's own ranks.
            return harness.on_ranks(on_rank, ranks.rank(), world=RANKS)

        return ranks.run(start_job, len(jobs), deadline=harness.DEADLINE)
