"""Runs keepstep's protocols for many ranks in one process, on links and a store in memory that count.

A rank's clock gives the rounds: each request to the store, and each hop along a link, is one after those
that it depends on.
"""

import queue
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch

from keepstep._distributed import GroupCoordinator
from keepstep._distributed.c10d.interceptor import Interceptor
from keepstep._distributed.c10d.operators import signature
from keepstep._distributed.log import journal
from keepstep._distributed.log.collective_log import CollectiveLog
from keepstep._distributed.log.collectives import Collective, GroupId, Membership, TensorSpec
from keepstep._distributed.transport.mailbox import Mailbox
from keepstep._distributed.transport.tree import Tree, neighbours
from keepstep._guards.hang_report import diagnosis
from keepstep._guards.hang_report.surveys import Surveyor
from keepstep._patching import replaced
from keepstep._session import Host, HostSpec

NODE = 8  # ranks


class Cost(NamedTuple):
    messages: int  # of all ranks
    most_messages: int  # of one rank
    most_bytes: int
    rounds: int


@dataclass
class Meter:
    messages: int = 0
    bytes: int = 0
    clock: int = 0


class SimulatedLink:
    def __init__(self, meter, inbox, outbox):
        self._meter = meter
        self._inbox = inbox
        self._outbox = outbox

    def send(self, data):
        self._meter.messages += 1
        self._meter.bytes += len(data)
        self._outbox.put((self._meter.clock + 1, data))

    def receive(self):
        clock, data = self._inbox.get()
        self._meter.clock = max(self._meter.clock, clock)
        self._meter.bytes += len(data)
        return data

    def expose(self, *_):
        pass

    def is_gone(self):
        return False


class SimulatedStore:
    """One rank's client. While a rank waits for answers, it lets the others' listeners run."""

    def __init__(self, job, meter):
        self._job = job
        self._meter = meter

    def _request(self, key, change=None, sent=b""):
        clock, value = self._job.keys.get(key, (0, b""))
        self._meter.clock = max(self._meter.clock, clock) + 1
        self._meter.messages += 1
        if change and change(value) != value:
            self._job.keys[key] = self._meter.clock, (value := change(value))
        self._meter.bytes += len(key) + len(sent)
        return value

    def _reply(self, value):
        self._meter.bytes += len(value)
        return value

    def wait(self, keys, _):
        self._request(keys[0])

    def get(self, key):
        return self._reply(self._request(key))

    def compare_set(self, key, _, desired):
        return self._reply(self._request(key, lambda value: value or desired or b"", desired))

    def append(self, key, data):
        self._request(key, lambda value: value + data, data)

    def add(self, key, amount):
        return self._request(key, lambda value: (value or 0) + amount)

    def delete_key(self, key):
        self._request(key)
        del self._job.keys[key]

    def check(self, keys):
        self._job.deliver()
        return bool(self._request(keys[0]))


class SimulatedLog(CollectiveLog):
    """It also takes the place of the rank's `Dummies`, and records them instead of issuing them."""

    def __init__(self, rank, world, is_mesh):
        super().__init__(rank, world, lambda: self._groups)
        node, place = divmod(rank, NODE)
        mesh = {
            GroupId("shard", NODE * node): Membership(place, NODE),
            GroupId("replicate", place): Membership(node, world // NODE),
        }
        self._groups = mesh if is_mesh else {GroupId("0", 0): Membership(rank, world)}

    def issue(self, elements):
        """An all-reduce on each of its groups."""
        for group_id in self._groups:
            spec = TensorSpec((elements,), torch.bfloat16, False, 0)
            self.start(Collective(group_id, 0, "allreduce_", [[spec]], {"reduce_op": 0}))

    def start(self, collective):
        index = list(self._groups).index(collective.group_id)
        call = self.new_call(collective, signature(collective), index, self._groups[collective.group_id])
        with self.lock:
            self.record(call)

    def finish(self, dummies, _):
        for dummy in dummies:
            self.start(dummy)


class SimulatedHost(Host):
    def wrapped(self):
        return self.model

    def step_count(self):
        return 7


class SimulatedJob:
    """All ranks in one process group or, if it `is_mesh`, sharded in each node and replicated across them."""

    def __init__(self, world, is_mesh=False):
        self.keys = {}
        self.silent = set()
        self._meters = [Meter() for _ in range(world)]
        self.ranks = []
        self.surveyors = []
        queues = defaultdict(queue.SimpleQueue)
        host = SimulatedHost(torch.nn.Identity(), HostSpec(world))
        for rank, meter in enumerate(self._meters):
            peers = neighbours(rank, world)
            tree = Tree(
                rank, world, {p: SimulatedLink(meter, queues[p, rank], queues[rank, p]) for p in peers}
            )
            with replaced(journal, "JOURNAL_BYTES", 64):
                log = SimulatedLog(rank, world, is_mesh)
            mailbox = Mailbox(SimulatedStore(self, meter), "keepstep/0123456789ab", rank, world)
            coordinator = GroupCoordinator(torch.device("cpu"), Interceptor(log), mailbox, tree)
            self.ranks.append(coordinator)
            self.surveyors.append(Surveyor(coordinator, host, True, lambda: True))

    def deliver(self):
        for mailbox in (each.mailbox for each in self.ranks if each.rank not in self.silent):
            while f"{mailbox.name}/{mailbox._unread}" in self.keys:
                mailbox.receive()

    def cost(self):
        """Since the last call."""
        messages, sizes, clocks = zip(*((m.messages, m.bytes, m.clock) for m in self._meters), strict=True)
        for meter in self._meters:
            meter.messages = meter.bytes = meter.clock = 0
        self.keys = {key: (0, value) for key, (_, value) in self.keys.items()}
        return Cost(sum(messages), max(messages), max(sizes), max(clocks))

    def on_all(self, function):
        """Each rank's result. Ranks wait for each other, so each has a thread."""
        results = {}
        earlier = threading.stack_size(2**18)
        threads = [
            threading.Thread(
                target=lambda each=each: results.update({each.rank: function(each)}), daemon=True
            )
            for each in self.ranks
        ]
        for thread in threads:
            thread.start()
        threading.stack_size(earlier)
        for thread in threads:
            thread.join(300)
        return [results[each.rank] for each in self.ranks]

    def vote(self):
        """A healthy one, in which each rank counts other tokens."""
        for each in self.ranks:
            each.log.issue(100)
        tallies = self.on_all(lambda each: each.vote("the end of forward", [each.rank, 1], 0b1011))
        world = len(self.ranks)
        assert all(each.sums == (sum(range(world)), world) for each in tallies[:: world // 4 + 1])
        return self.cost()

    def abandon(self, failed=5, ahead=10):
        """One rank fails, while all others have issued some more collectives."""
        for each in self.ranks:
            each._abandonment.begin_attempt()
            for number in range(ahead * (each.rank != failed)):
                each.log.issue(1000 + number)
        self.ranks[failed].mailbox.is_first("abandon/1")
        self.ranks[failed]._abandonment._lead(bool)
        self.deliver()
        self.on_all(lambda each: each._abandonment.drain(each.log))
        assert sum(each.log.checksum() for each in self.ranks) == 0
        return self.cost()

    def survey(self, stray=5, ahead=10):
        """Of a deadlock: one rank has issued a collective of its own before the common ones."""
        self.ranks[stray].log.issue(3)
        for each in self.ranks:
            for number in range(ahead):
                each.log.issue(1000 + number)
        survey, history, _ = self.surveyors[stray].ask(bool)
        assert diagnosis.is_deadlock(survey, history)
        self.report = self.surveyors[stray].report(survey, history)
        return self.cost()
