"""Counts store traffic of many ranks in one process. `python -m support.simulated_ranks WORLD...`"""

import json
import resource
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

from keepstep._distributed import mailbox
from keepstep._distributed.abandoning import Abandonment
from keepstep._distributed.drain import Collective, GroupId, Position, Spec
from keepstep._guards.hang_report import diagnosis
from keepstep._guards.hang_report.diagnosis import Whereabouts

GROUP = GroupId("0", 0)


class CountingStore:
    def __init__(self, store, traffic):
        self._store, self._traffic = store, traffic

    def __getattr__(self, name):
        def call(*args):
            result = getattr(self._store, name)(*args)
            self._traffic.append(sum(len(value) for value in (*args, result) if isinstance(value, bytes)))
            return result

        return call


class SimulatedLog:
    """A rank with no process group. All but rank 0 are blocked in one all-reduce."""

    def __init__(self, rank):
        self.rank, self.lock, self.gate, self.owed = rank, threading.RLock(), None, None

    def counts(self):
        return {GROUP: int(self.rank > 0)}

    def places(self):
        return {GROUP: self.rank}

    def recent(self, after=None):
        return [Collective(GROUP, 1, "allreduce_", [[Spec((4,), torch.float32, True, 0)]], {})] * (
            self.rank > 0
        )

    def issue_dummies(self, dummies, device):
        self.owed = len(dummies)

    def report(self, *_):
        recent = self.recent() or [Collective(GROUP, 1, "barrier", [Spec((1,), torch.uint8, True, 0)], {})]
        return diagnosis.Report(
            7, Position({GROUP: 1}, self.places()), recent, True, Whereabouts("", frozenset(), False)
        )


def store_traffic(world):
    """The operations and bytes of abandoning a step, and of surveying a hang."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server, traffic, connect = (
        dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=60)),
        [],
        mailbox._connect,
    )
    mailbox._connect = lambda store: CountingStore(connect(store), traffic)
    logs = [SimulatedLog(rank) for rank in range(world)]
    boxes = [mailbox.Mailbox(server, "job", rank, world) for rank in range(world)]
    protocols = [Abandonment(log, box, 60, lambda _: False) for log, box in zip(logs, boxes, strict=True)]
    for log, box, protocol in zip(logs, boxes, protocols, strict=True):
        box.handlers["survey"] = log.report
        protocol.begin_attempt()
    for protocol in protocols:  # rank 0 fails first, and so leads
        protocol.drain(torch.device("cpu"))
    assert [log.owed for log in logs] == [1] + [0] * (world - 1)
    abandoning = list(traffic)
    assert f"ranks 1-{world - 1}" in diagnosis.deadlock(boxes[0].ask("survey", None, 60, lambda _: False))
    counts = [(len(part), sum(part)) for part in (abandoning, traffic[len(abandoning) :])]
    for box in boxes:
        box.close()
    mailbox._connect = connect
    return counts


if __name__ == "__main__":
    print(json.dumps([store_traffic(int(world)) for world in sys.argv[1:]]))
