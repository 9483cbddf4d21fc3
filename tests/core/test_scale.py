"""Many ranks: eight real ones, 1,024 simulated against a real store, and two nodes."""

import contextlib
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import keepstep
from keepstep.hangs import diagnosis
from keepstep.hangs.whereabouts import Whereabouts
from keepstep.loop import Guarded
from keepstep.protocol import mailbox
from keepstep.protocol.abandoning import Abandonment
from keepstep.protocol.leveling import Collective, Lane, Position, Spec
from support import engines, ranks, routes, toy

LANE = Lane("0", 0)


def test_eight_ranks_diverge_recover_and_report_a_hang():
    def case():
        fault = toy.Fault(
            "backward", 2, next(i for i in range(3) if routes.routed_batch(2, 5)[0, i] > 0), (5,)
        )
        model, optimizer = engines.wrap("fsdp2", routes.Skipping(fault), optimizer=routes.decaying_sgd)
        with pytest.raises(keepstep.HangError, match="ranks 0-2, 4-7"), Guarded(model, optimizer) as guarded:
            for fault.now in range(4):
                guarded.backward(lambda x: toy.error(model(x), x), routes.routed_batch(fault.now))
                guarded.step()
            weights = engines.full_weights(model)
            if ranks.rank() == 3:
                dist.barrier()
        return weights

    toy.assert_same(
        ranks.run(case, 8), routes.reference("fsdp2", routes.Skipping(), 4, 8, data=routes.routed_batch)
    )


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
        return {LANE: int(self.rank > 0)}

    def places(self):
        return {LANE: self.rank}

    def recent(self, after=None):
        return [Collective(LANE, 1, "allreduce_", [[Spec((4,), torch.float32, True, 0)]], {})] * (
            self.rank > 0
        )

    def issue_blanks(self, blanks, device):
        self.owed = len(blanks)

    def report(self, *_):
        recent = self.recent() or [Collective(LANE, 1, "barrier", [Spec((1,), torch.uint8, True, 0)], {})]
        return diagnosis.Report(
            7, Position({LANE: 1}, self.places()), recent, True, Whereabouts("", frozenset(), False)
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
    with ThreadPoolExecutor(64) as pool:  # connecting is mostly waiting
        boxes = list(pool.map(lambda rank: mailbox.Mailbox(server, "job", rank, world), range(world)))
    protocols = [Abandonment(log, box, 60, lambda _: False) for log, box in zip(logs, boxes, strict=True)]
    for log, box, protocol in zip(logs, boxes, protocols, strict=True):
        box.handlers["survey"] = log.report
        protocol.begin_attempt()
    for protocol in protocols:  # rank 0 fails first, and so leads
        protocol.level(torch.device("cpu"))
    assert [log.owed for log in logs] == [1] + [0] * (world - 1)
    abandoning = list(traffic)
    assert f"ranks 1-{world - 1}" in diagnosis.deadlock(boxes[0].ask("survey", None, 60, lambda _: False))
    return [(len(part), sum(part)) for part in (abandoning, traffic[len(abandoning) :])]


@pytest.mark.current  # torch 2.7 waits for a reverse DNS lookup at each connection
def test_store_traffic_grows_with_the_ranks_and_not_their_square():
    few, many = (ranks.run(lambda world=world: store_traffic(world), 1)[0] for world in (64, 1024))
    print("operations and bytes at 64 ranks:", few, "at 1,024:", many)
    for (few_calls, few_bytes), (calls, size) in zip(few, many, strict=True):
        assert calls < 1.2 * 16 * few_calls and size < 1.2 * 16 * few_bytes


@pytest.mark.current
def test_two_nodes_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "plain_loop.py"
    common = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    common += ["--master-addr=127.0.0.1", f"--master-port={ranks.free_port()}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(subprocess.Popen([*common, f"--node-rank={n}", example], **pipes))
            for n in range(2)
        ]
        for node in nodes:
            stack.callback(node.terminate)
        outputs = [node.communicate(timeout=120)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert "step 20" in outputs[0] and "different paths" in outputs[0]
