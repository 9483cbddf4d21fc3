"""Many ranks: eight real ones, 1,024 simulated against a real store, and two nodes."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import keepstep
from keepstep.loop import Guarded
from support import engines, ranks, routes, toy

TESTS = Path(__file__).parents[1]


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


def store_traffic(*worlds):
    # torch looks up a host name for each connection. With no attempts, none reaches the name server.
    environment = {**os.environ, "RES_OPTIONS": "attempts:0"}
    command = [sys.executable, "-m", "support.simulated_ranks", *map(str, worlds)]
    return json.loads(subprocess.check_output(command, env=environment, cwd=TESTS, timeout=ranks.DEADLINE))


@pytest.mark.parametrize("world", [256, 1024])
@pytest.mark.in_ci(world=[256])
def test_store_traffic_grows_with_the_ranks_and_not_their_square(world):
    few, many = store_traffic(64, world)
    print("operations and bytes at 64 ranks:", few, f"at {world}:", many)
    for (few_calls, few_bytes), (calls, size) in zip(few, many, strict=True):
        assert calls / few_calls < 1.2 * world / 64 and size / few_bytes < 1.2 * world / 64


def torchrun(nodes, ranks_each, *target):
    """Each node's output. Fails unless all exit cleanly."""
    common = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}"]
    common += [f"--nproc-per-node={ranks_each}", "--master-addr=127.0.0.1"]
    common += [f"--master-port={ranks.free_port()}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": TESTS}
    with contextlib.ExitStack() as stack:
        launchers = [
            stack.enter_context(subprocess.Popen([*common, f"--node-rank={n}", *target], **pipes))
            for n in range(nodes)
        ]
        for launcher in launchers:
            stack.callback(launcher.terminate)
        outputs = [launcher.communicate(timeout=ranks.DEADLINE)[0] for launcher in launchers]
    assert not any(launcher.returncode for launcher in launchers), outputs
    return outputs


@pytest.mark.current
@pytest.mark.full_only
def test_two_nodes_under_torchrun_diverge_and_recover(tmp_path):
    outputs = torchrun(2, 1, "-m", "support.torchrun_job", tmp_path)
    assert "Attempts redone: 1." in outputs[0] and "different paths" in outputs[0]
    expected = routes.reference("fsdp2", routes.Skipping(), 4, 2, data=routes.routed_batch)
    toy.assert_same([torch.load(tmp_path / f"weights{rank}") for rank in range(2)], expected)
