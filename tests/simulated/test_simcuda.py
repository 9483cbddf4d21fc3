"""The simulated device has the habits of CUDA and NCCL that the other tests rely on."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from support import devices, engines, ranks, simcuda, toy
from support.simcuda import _build

MEGABYTE = 2**20


def test_mixing_devices_raises():
    (error,) = ranks.errors(lambda: torch.ones(2, device="cuda") + torch.ones(2), 1)
    assert error.startswith("RuntimeError: Expected all tensors to be on the same device"), error


def test_the_allocator_fails_at_its_limit_until_memory_is_freed():
    def case():
        simcuda.allow(1.5 * MEGABYTE)
        held = torch.empty(MEGABYTE, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            torch.empty_like(held)
        del held
        torch.empty(MEGABYTE, dtype=torch.uint8, device="cuda")
        return simcuda.statistics()["peak"]

    assert ranks.run(case, 1) == [MEGABYTE]


def test_the_host_runs_ahead_until_it_reads_a_value():
    def case():
        with simcuda.counting_syncs() as syncs:
            simcuda.sleep(0.5)
            total = torch.ones(3, device="cuda").sum()
            assert not torch.cuda.current_stream().query()
            assert not syncs
            assert total.item() == 3
        return list(syncs)

    ((sync,),) = ranks.run(case, 1)
    reason, line = sync
    assert reason == "_local_scalar_dense"
    assert line.startswith("simulated/test_simcuda.py:")


def test_a_queued_kernels_error_is_sticky():
    def case():
        table = torch.ones(2, 2, device="cuda")
        index = torch.tensor([5], device="cuda")
        simcuda.sleep(0.2)
        torch.nn.functional.embedding(index, table)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="device-side assert triggered"):
                torch.cuda.synchronize()

    ranks.run(case, 1)


def test_a_collective_returns_before_the_peer_has_joined_it():
    def case():
        engines.join()
        value = torch.ones(1, device=devices.own())
        dist.all_reduce(value)  # a group's first collective blocks the host
        torch.cuda.synchronize()
        if ranks.rank() == 1:
            time.sleep(0.5)
        dist.all_reduce(value)
        if ranks.rank() == 0:
            assert not torch.cuda.current_stream().query()
        return value.item()

    assert ranks.run(case) == [4, 4]


def test_a_dead_peer_raises_nothing():
    def case():
        engines.join()
        dist.barrier()
        if ranks.rank() == 1:
            time.sleep(0.2)
            ranks.die()
        dist.barrier()

    survivor, _ = ranks.outcomes(case, grace=1)
    assert survivor.status == "hang", survivor


def test_an_abort_releases_its_own_collectives_and_waits_for_those_of_other_groups():
    def case():
        engines.join()
        groups = [dist.new_group(), dist.new_group()]
        for group in groups:
            dist.barrier(group)
        if ranks.rank() == 1:
            return None
        value = torch.ones(1, device=devices.own())
        for group in groups:
            dist.all_reduce(value, group=group)
        first_abort = threading.Thread(target=groups[0].abort)
        first_abort.start()
        first_abort.join(0.3)
        assert first_abort.is_alive()
        groups[1].abort()
        first_abort.join()
        return value.item()

    assert ranks.run(case) == [1, None]


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(_build, "CACHE", tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ImportError, match=r"g\+\+, which is not on the PATH") as caught:
        _build.library()
    assert caught.value.name == "simulated device"


def test_ranks_can_be_forked_after_a_backward_on_the_cpu():
    def on_the_device():
        def load(step, rank):
            return toy.batch(step, rank).cuda()

        weights = toy.reference(2, model=toy.Net().cuda(), data=load)
        return {name: weight.cpu() for name, weight in weights.items()}

    expected = toy.reference(2)
    toy.assert_same(ranks.run(on_the_device, 1), expected)
