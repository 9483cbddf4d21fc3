"""Out-of-memory recovery on each engine, in a plain loop."""

import contextlib
import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, ShardingStrategy

import keepstep
from keepstep.loop import Guarded
from memory_limit import headroom
from support import engines, ranks, toy
from support.faults import FailAllocation

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")


def train(engine, fault, steps=4, around=contextlib.nullcontext, data=toy.batch, guards=None, **options):
    model, optimizer = engines.wrap(engine, toy.Net(fault), **options)
    with Guarded(model, optimizer, **(guards or {})) as guarded:
        for fault.now in range(steps):
            batch = data(fault.now)
            with around(fault.now):
                guarded.backward(lambda x: toy.error(model(x), x), batch)
            optimizer.step()
            optimizer.zero_grad()
    return engines.full_weights(model)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.in_ci(world=[2], engine=["fsdp1", "zero1", "zero2"])
def test_any_place_rank_and_step(engine, world):
    def case():
        results = []
        for index, (place, step) in enumerate(itertools.product(["forward", "backward"], [0, 1, 3])):
            fault = toy.Fault(place, step, block=(index + index // 3) % 3, ranks=(index % world,))
            results.append(train(engine, fault))
            assert fault.fired == (ranks.rank() in fault.ranks)
        return results

    toy.assert_same(itertools.chain(*ranks.run(case, world)), toy.reference(4, world))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("stride", [1, 5])
@pytest.mark.in_ci(engine=["ddp", "fsdp2"], stride=[5])
def test_each_allocation_of_a_step_may_fail(engine, stride):
    """One long run, in which each step fails a later allocation than the last."""

    def case():
        model, optimizer = engines.wrap(engine, toy.Net(), optimizer=slow_sgd)
        with Guarded(model, optimizer) as guarded:
            for step in itertools.count():
                guarded._session._loop.ladder.paces.clear()  # so that each failure is met by a plain retry
                engines.rebuild_buckets(model)
                batch = toy.batch(step)
                is_due = step > 2 and step % 2 == ranks.rank()
                with FailAllocation(stride * (step - 2) if is_due else -1) as mode:
                    guarded.backward(lambda x: toy.error(model(x), x), batch)
                optimizer.step()
                optimizer.zero_grad()
                has_passed_the_end = torch.tensor(int(mode.remaining > 0))
                torch.distributed.all_reduce(has_passed_the_end)
                if has_passed_the_end:
                    return step + 1, engines.full_weights(model)

    results = ranks.run(case, deadline=120)
    steps = results[0][0]
    assert stride * steps > 40
    toy.assert_same([weights for _, weights in results], toy.reference(steps, optimizer=slow_sgd))


def slow_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.005)


def test_a_two_by_two_mesh():
    def case():
        engines.join()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        faults = [toy.Fault(place, 1, ranks=(rank,)) for place in ("forward", "backward") for rank in (0, 3)]
        return [train("fsdp2", fault, mesh=mesh) for fault in faults]

    toy.assert_same(itertools.chain(*ranks.run(case, 4)), toy.reference(4, 4))


VARIANTS = [
    ("ddp", {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.0005}),
    ("ddp", {"find_unused_parameters": True}),
    ("fsdp1", {"use_orig_params": False, "forward_prefetch": True}),
    ("fsdp1", {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}),
    ("fsdp1", {"sharding_strategy": ShardingStrategy.NO_SHARD}),
    ("fsdp1", {"mixed_precision": MixedPrecision(torch.bfloat16)}),
    ("fsdp2", {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}),
    ("fsdp2", {"reshard_after_forward": False}),
    *[
        pytest.param(f"zero{stage}", options, marks=pytest.mark.current)
        for stage in (1, 2, 3)
        for options in ({"offload_optimizer": {"device": "cpu"}}, {"overlap_comm": True})
    ],
    pytest.param("zero3", {"stage3_param_persistence_threshold": 10}, marks=pytest.mark.current),
]


@pytest.mark.parametrize(("engine", "options"), VARIANTS, ids=str)
@pytest.mark.in_ci(engine=["ddp", "fsdp1", "zero2"])
def test_engine_options(engine, options):
    def case():
        faults = [toy.Fault(place, step, 0) for place in ("forward", "backward") for step in (0, 2)]
        return [train(engine, fault, guards={"lockstep": fault.step == 2}, **options) for fault in faults]

    tolerance = 5e-3 if "bfloat16" in str(options) else 1e-6
    toy.assert_same(itertools.chain(*ranks.run(case)), toy.reference(4), tolerance=tolerance)


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp2", "zero3"))
def test_ranks_with_batches_of_different_sizes(engine):
    def data(step, rank=None):
        return toy.batch(step, rank, size=[8, 3, 1][ranks.rank() if rank is None else rank])

    guards = {"auto_microbatch": {"vote_each_collective": engine == "fsdp2", "weight": "samples"}}
    fault = toy.Fault("backward", 1, ranks=(0,), times=toy.UNTIL_SPLIT)
    results = ranks.run(lambda: train(engine, fault, data=data, guards=guards), 3)
    toy.assert_same(results, toy.reference(4, 3, data=data))


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp2", "zero3"))
@pytest.mark.in_ci(engine=["fsdp2"])
@pytest.mark.own_process
def test_a_real_allocator_failure_on_one_rank(engine):
    def data(step, rank=None):
        return toy.batch(step, rank, size=2**19 if step == 1 else 8)  # 16 MB for each activation

    def limit(step):
        if step == 1 and ranks.rank() == 1:
            return headroom(110)  # Half of the batch fits in 90 MB, and all of it, recomputed, in 150.
        return contextlib.nullcontext()

    def case():
        sizes = []
        forward = toy.Net.forward
        toy.Net.forward = lambda net, x: sizes.append(len(x)) or forward(net, x)
        return train(engine, toy.Fault(), 3, limit, data, {"auto_microbatch": {"weight": "samples"}}), sizes

    results = ranks.run(case)
    assert 8 < results[0][1][-2] < 2**19
    toy.assert_same([weights for weights, _ in results], toy.reference(3, data=data), tolerance=1e-5)


def test_accumulation_that_was_not_announced_is_an_error_and_not_a_lost_gradient():
    fault = toy.Fault("forward", 1, ranks=(0,))
    model = toy.Net(fault)
    with pytest.raises(keepstep.OutOfMemoryError, match="accumulate=True"), Guarded(model) as guarded:
        for fault.now in range(2):
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(fault.now))
