"""Many ranks: eight real ones, 1,024 simulated, and two nodes."""

import contextlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import keepstep
from keepstep._distributed import connect
from keepstep._distributed.transport import interfaces, linking, tree
from keepstep._distributed.transport.restarts import join_generation
from keepstep.loop import Guarded
from support import engines, ranks, routes, toy
from support.simulated_ranks import SimulatedJob

TESTS = Path(__file__).parents[2]


def test_eight_ranks_diverge_recover_and_report_a_hang():
    def case():
        fault = toy.Fault(
            "backward", 2, next(i for i in range(3) if routes.routed_batch(2, 5)[0, i] > 0), (5,)
        )
        model, optimizer = engines.wrap("fsdp2", routes.Skipping(fault), optimizer=routes.decaying_sgd)
        before = sockets()
        with pytest.raises(keepstep.HangError, match="ranks 0-2, 4-7"), Guarded(model, optimizer) as guarded:
            # One for each link, one to listen on, and two to the store. Rank 0 also has the store's ends.
            assert ranks.rank() == 0 or sockets() - before == len(tree.neighbours(ranks.rank(), 8)) + 3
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


@pytest.mark.parametrize("world", [*range(2, 19), 63, 64, 65, 257])
def test_a_vote_gives_every_rank_all_values_in_order(world):
    job = SimulatedJob(world)
    tallies = job.on_all(lambda each: each.vote(each.rank // 3, [each.rank], 1 | 2 << each.rank))
    assert tallies == [tallies[0]] * world
    assert tallies[0].of_each_rank() == [rank // 3 for rank in range(world)]
    assert tallies[0][1:] == ((sum(range(world)),), 2 ** (world + 1) - 1, 1)


@pytest.mark.parametrize("silent", [{0}, {9, 70}, set(range(8, 16))])
def test_a_silent_rank_hides_no_other_ranks_answer(silent):
    job = SimulatedJob(71)
    job.silent = silent
    for each in job.ranks:
        topic = each.mailbox.subscribe("who", lambda *_, rank=each.rank: {rank}, set.union)
    answers = job.ranks[3].mailbox.ask(topic, None, 0)
    assert answers.merged == set(range(71)) - silent
    assert answers.silent == sorted(silent)


def test_what_a_rank_pays_grows_with_the_logarithm_of_the_ranks():
    few = SimulatedJob(32)
    many = SimulatedJob(1024)
    for protocol in (SimulatedJob.vote, SimulatedJob.abandon, SimulatedJob.survey):
        assert all(
            large < 2.5 * small for small, large in zip(protocol(few)[1:], protocol(many)[1:], strict=True)
        )
    assert "rank 5 " in many.report and "ranks 0-4, 6-1023 " in many.report


def sockets():
    return sum("socket:" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())


def test_a_distant_rank_that_dies_is_named_although_its_only_neighbour_is_busy():
    def case():
        engines.join()
        with connect(torch.device("cpu"), 6) as coordinator:
            dist.barrier()
            if ranks.rank() == 5:
                ranks.die()
            if ranks.rank() == 4:
                coordinator.mailbox.wait(lambda: coordinator.stop.cause, ranks.DEADLINE)
            dist.recv(torch.zeros(1), 5)

    errors = [outcome.error[:22] for outcome in ranks.outcomes(case, 6, grace=30)]
    assert errors == ["HangError: Rank 5 died"] * 5 + [""]


@pytest.mark.parametrize("for_nccl", [None, "lo", "=absent0,lo", "absent0"])
def test_gloo_finds_a_way_if_its_own_interface_is_missing_on_one_rank(for_nccl):
    def case():
        model, _ = engines.wrap("ddp", toy.Net())
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0" if ranks.rank() == 1 else "lo"
        if for_nccl:
            os.environ["NCCL_SOCKET_IFNAME"] = for_nccl
        warnings.simplefilter("error")
        with Guarded(model) as guarded:
            return guarded._session.ranks.coordinator.gather(ranks.rank())

    assert ranks.run(case, 3) == [[0, 1, 2]] * 3


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [
        ("ib", "ib0"),
        ("ib1,eth", "ib1"),
        ("=eth1", "eth1"),
        ("^lo,docker", "eth10"),
        (" ^=lo, docker0,eth10 ", "eth1"),
    ],
)
def test_nccls_choice_of_interface_is_read_as_nccl_reads_it(setting, chosen, monkeypatch):
    names = ["lo", "docker0", "eth10", "eth1", "ib0", "ib1"]
    monkeypatch.setattr(interfaces.socket, "if_nameindex", lambda: list(enumerate(names)))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
    assert interfaces.nccl_interface() == chosen


def test_if_gloo_has_no_way_the_job_goes_on_with_one_warning(monkeypatch):
    start_gloo = linking.start_gloo

    def fail_on_rank_1(*args, **kwargs):
        if ranks.rank() == 1:
            raise RuntimeError("no interface")
        return start_gloo(*args, **kwargs)

    def case():
        model, optimizer = engines.wrap("ddp", toy.Net().eval())
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for step in range(2):
                with Guarded(model, optimizer) as guarded:
                    guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step))
                    guarded.step()
        assert model.module.training
        return engines.full_weights(model), [
            str(each.message) for each in seen if "keepstep" in str(each.message)
        ]

    monkeypatch.setattr(linking, "start_gloo", fail_on_rank_1)
    for weights, (warning,) in ranks.run(case):
        toy.assert_same([weights], toy.reference(2))
        assert "goes on without AutoMicrobatch, Lockstep, HangReport" in warning
        assert "cannot start on rank 1" in warning and "GLOO_SOCKET_IFNAME" in warning


@pytest.mark.parametrize("name", ["TORCH_GLOO_LAZY_INIT", "TORCHELASTIC_RESTART_COUNT"])
def test_ranks_connect_with_the_variables_of_large_jobs(name):
    def case():
        os.environ[name] = value = "1" if "LAZY" in name else str(ranks.rank())
        with Guarded(*engines.wrap("ddp", toy.Net())) as guarded:
            assert os.environ[name] == value
            return guarded._session.ranks.coordinator.gather(ranks.rank())

    assert ranks.run(case, 3) == [[0, 1, 2]] * 3


def test_each_restart_on_a_store_that_lives_on_gets_keys_of_its_own():
    store = dist.HashStore()
    arrivals = [(0, 1, 2), (2, 0, 1), (1,), (1, 2, 0), (0, 3, 1, 2)]
    found = [{join_generation(store, rank) for rank in order} for order in arrivals]
    assert found == [{1}, {2}, {3}, {4}, {5}]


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
