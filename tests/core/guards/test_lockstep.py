"""Divergent paths on each engine, in a plain loop."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import BackwardPrefetch, MixedPrecision, MixedPrecisionPolicy, ShardingStrategy
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from keepstep.loop import Guarded
from support import engines, ranks, routes, toy
from support.routes import Maze, Skipping, routed_batch

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")
STEPS = 8


def train(
    engine,
    net,
    data=toy.batch,
    optimizer=routes.decaying_sgd,
    accumulate=1,
    guards=None,
    no_sync=False,
    **options,
):
    """Trains for STEPS batches, with an evaluation in the middle, and returns the whole weights."""
    model, optimizer = engines.wrap(engine, net, (routes.Unit, toy.Block), optimizer, accumulate, **options)
    fault = net.blocks[0].fault if isinstance(net, Skipping) else toy.Fault()
    is_deepspeed = model is optimizer
    divisor = 1 if is_deepspeed else accumulate  # DeepSpeed divides by itself.

    def loss(x):
        return toy.error(model(x), x) / divisor

    with Guarded(model, optimizer, **(guards or {})) as guarded:
        for step in range(STEPS):
            fault.now = step
            is_last = (step + 1) % accumulate == 0
            with model.no_sync() if no_sync and not is_last else contextlib.nullcontext():
                guarded.backward(loss, data(step), accumulate=not is_last)
            if step == 4:
                guarded.evaluate(model, data(99))
            if is_last or is_deepspeed:
                guarded.step()
    return engines.full_weights(model)


def blocks_run_for(x):
    """Returns the indices of the blocks that a Skipping model runs for this batch."""
    return [index for index in range(toy.BLOCKS) if x[0, index] > 0]


def fault_in_backward(step):
    """Rank 1 runs out of memory in the first block that it does not skip at this step."""
    return toy.Fault("backward", step, blocks_run_for(routed_batch(step, 1))[0])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("world", "seeds"), [(2, range(2)), (2, range(2, 4)), (3, range(4, 6))])
@pytest.mark.in_ci(seeds=[range(2)])
def test_random_trees_and_random_routes(engine, world, seeds):
    results = ranks.run(lambda: [train(engine, Maze(seed), accumulate=1 + seed % 2) for seed in seeds], world)
    for seed, weights in zip(seeds, zip(*results, strict=True), strict=True):
        toy.assert_same(weights, routes.reference(engine, Maze(seed), STEPS, world, accumulate=1 + seed % 2))


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3"))
@pytest.mark.in_ci(engine=["fsdp1", "zero2"])
def test_checkpointing_and_adamw(engine):
    def adamw(parameters):
        return torch.optim.AdamW([p for p in parameters if p.requires_grad], 1e-3, eps=1e-3, weight_decay=0.5)

    reentrant_modes = (False,)
    if engine == "fsdp1":
        reentrant_modes = ()
    elif engine == "fsdp2":
        # Only a recent FSDP2 can recompute one unit twice in both ways, even if all ranks do.
        reentrant_modes = (False, True) if torch.__version__ >= "2.13" else ()

    def build():
        return [Maze(0, checkpoints=reentrant_modes), Recomputing(False), Recomputing(True)]

    results = ranks.run(lambda: [train(engine, net, routed_batch, adamw) for net in build()])
    for net, weights in zip(build(), zip(*results, strict=True), strict=True):
        toy.assert_same(weights, routes.reference(engine, net, STEPS, 2, adamw, data=routed_batch))


class Recomputing(toy.Net):
    def __init__(self, is_reentrant):
        super().__init__()
        self.is_reentrant = is_reentrant

    def forward(self, x):
        hidden = self.head(x)
        for index, block in enumerate(self.blocks):
            if x[0, index] > 0:
                hidden = torch.utils.checkpoint.checkpoint(block, hidden, use_reentrant=self.is_reentrant)
        return hidden


VARIANTS = [
    ("ddp", {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.0005}),
    ("ddp", {"find_unused_parameters": True}),
    ("fsdp1", {"use_orig_params": False, "forward_prefetch": True}),
    ("fsdp1", {"backward_prefetch": BackwardPrefetch.BACKWARD_POST}),
    ("fsdp1", {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}),
    ("fsdp1", {"mixed_precision": MixedPrecision(torch.bfloat16)}),
    ("fsdp2", {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}),
    ("fsdp2", {"reshard_after_forward": False}),
    *[
        pytest.param(f"zero{stage}", options, marks=pytest.mark.current)
        for stage in (1, 2, 3)
        for options in ({"offload_optimizer": {"device": "cpu"}}, {"overlap_comm": True})
    ],
    pytest.param(
        "zero3",
        {"stage3_param_persistence_threshold": 10, "stage3_max_reuse_distance": 10**9},
        marks=pytest.mark.current,
    ),
]


@pytest.mark.parametrize(("engine", "options"), VARIANTS, ids=str)
@pytest.mark.in_ci(engine=["ddp", "fsdp2", "zero3"])
def test_engine_options_with_accumulation_and_a_failure_in_a_divergent_step(engine, options):
    def case():
        fault = fault_in_backward(5)
        weights = train(engine, Skipping(fault), routed_batch, accumulate=2, **options)
        assert fault.fired == (ranks.rank() == 1)
        return weights

    expected = routes.reference(engine, Skipping(), STEPS, data=routed_batch, accumulate=2)
    toy.assert_same(ranks.run(case), expected, tolerance=1e-2 if "bfloat16" in str(options) else 1e-6)


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.in_ci(world=[2])
def test_fsdp1_reduces_what_no_sync_has_kept_for_a_unit_that_the_last_batch_skips(world):
    variants = [{}, {"use_orig_params": False}, {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}]

    def nets():
        """FSDP1 cannot flatten the maze's frozen layers without use_orig_params."""
        failing = Skipping(fault_in_backward(4))
        return [(Maze(seed), {}) for seed in range(2)] + [(copy.deepcopy(failing), each) for each in variants]

    def case():
        return [
            train("fsdp1", net, routed_batch, accumulate=4, no_sync=True, **options)
            for net, options in nets()
        ]

    for (net, _), weights in zip(nets(), zip(*ranks.run(case, world), strict=True), strict=True):
        toy.assert_same(
            weights, routes.reference("fsdp1", net, STEPS, world, data=routed_batch, accumulate=4)
        )


def test_a_two_by_two_mesh():
    def case():
        engines.join()
        return train(
            "fsdp2", Maze(1), mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        )

    toy.assert_same(ranks.run(case, 4), routes.reference("fsdp2", Maze(1), STEPS, 4))


def one_skipped_each(step, rank=None):
    """Returns a batch for which each rank skips the block that has its own number."""
    x = toy.batch(step, rank)
    x[:, : toy.BLOCKS] = 1 - 2 * torch.eye(toy.BLOCKS)[ranks.rank() if rank is None else rank]
    return x


def test_control_skipping_layers_of_one_size_gives_wrong_weights_and_no_error():
    weights, _ = ranks.run(lambda: train("fsdp2", Skipping(), one_skipped_each, guards=engines.UNCONNECTED))
    with pytest.raises(AssertionError, match="not close"):
        toy.assert_same(
            [weights], routes.reference("fsdp2", Skipping(), STEPS, data=one_skipped_each), tolerance=1e-3
        )


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3"))
def test_ranks_that_do_not_diverge_make_two_exchanges_a_pass(engine):
    def case():
        model, optimizer = engines.wrap(engine, toy.Net())
        with Guarded(model, optimizer) as guarded:
            coordinator = guarded._session.ranks.coordinator
            counts = []
            for step in range(7):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step))
                guarded.step()
                counts.append(coordinator.log.vote_count())
        return counts[-1] - counts[-3]

    assert ranks.run(case) == [4, 4]


def test_a_stand_in_fires_no_hook_and_draws_no_random_number(caplog):
    def case():
        net = Skipping()
        calls = []
        for block in net.blocks:
            block.register_forward_pre_hook(lambda block, _: calls.append(block.index))
        state = torch.get_rng_state()
        train("fsdp2", net, routed_batch)
        assert torch.equal(state, torch.get_rng_state())
        steps = [0, 1, 2, 3, 4, 99, 5, 6, 7]
        assert calls == [index for step in steps for index in blocks_run_for(routed_batch(step))]
        return caplog.text

    assert "took different paths in 1 of" in ranks.run(case)[0]


class Communicating(Skipping):
    def __init__(self, where):
        super().__init__()
        self.get_submodule(where).register_forward_hook(lambda *_: dist.all_reduce(torch.ones(1)))


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_a_users_collective_works_after_a_skipped_module_and_is_named_inside_one(engine):
    results = ranks.run(lambda: train(engine, Communicating("head"), routed_batch))
    toy.assert_same(results, routes.reference(engine, Skipping(), STEPS, data=routed_batch))
    for error in ranks.errors(lambda: train(engine, Communicating("blocks.1"), routed_batch)):
        assert error.startswith("UnsupportedError") and "all_reduce in blocks.1" in error


def test_tensor_parallelism_is_named():
    def case():
        engines.join()
        net = parallelize_module(toy.Net(), init_device_mesh("cpu", (2,)), {"head": ColwiseParallel()})
        engines.shard(net.blocks[0])
        with pytest.warns(UserWarning, match="Lockstep is off: head is tensor parallel"), Guarded(net):
            pass

    ranks.run(case)


def in_backward(_, __, output):
    """This forward hook issues a collective when backward reaches its module."""
    if output.requires_grad:
        output.register_hook(lambda _: dist.all_reduce(torch.ones(1)))


def with_the_peer(*_):
    """This forward hook sends to the other rank, and receives from it."""
    peer = 1 - ranks.rank()
    for work in (dist.isend(torch.ones(1), peer), dist.irecv(torch.ones(1), peer)):
        work.wait()


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("hook", "named"), [(in_backward, "all_reduce in backward"), (with_the_peer, "send or recv in blocks")]
)
def test_collectives_of_different_skipped_modules_are_never_paired(engine, hook, named):
    def case(data):
        net = Skipping()
        for block in net.blocks:
            block.up.register_forward_hook(hook)
        return train(engine, net, data)

    expected = routes.reference(engine, Skipping(), STEPS, data=lambda step, _: routed_batch(step, 0))
    toy.assert_same(ranks.run(lambda: case(lambda step: routed_batch(step, 0))), expected)
    for error in ranks.errors(lambda: case(one_skipped_each)):
        assert error.startswith("UnsupportedError") and named in error, error


def test_ddp_does_not_show_its_zeros_to_a_parameters_hook():
    def build(norm):
        net = Skipping()
        net.blocks[1].up.weight.register_hook(lambda gradient: norm * gradient / gradient.norm())
        return net

    # The reference has halved each rank's gradient before the hook, where DDP does so after it.
    expected = routes.reference("ddp", build(0.05), STEPS, data=one_skipped_each)
    toy.assert_same(ranks.run(lambda: train("ddp", build(0.1), one_skipped_each)), expected)


def test_fsdp2_passes_that_do_not_sync_with_a_failed_evaluation_between_them():
    def case():
        def evaluate(x):
            output = model(x)
            if ranks.rank() and len(x) == toy.BATCH:
                raise torch.OutOfMemoryError
            return output

        model, optimizer = engines.wrap("fsdp2", Skipping(), optimizer=routes.decaying_sgd)
        with Guarded(model, optimizer) as guarded:
            for step in range(12):
                model.set_requires_gradient_sync(bool(step % 2))
                guarded.backward(
                    lambda x: toy.error(model(x), x) / 2, routed_batch(step), accumulate=not step % 2
                )
                if step == 4:
                    guarded.evaluate(evaluate, routed_batch(step))
                if step % 2:
                    guarded.step()
        return engines.full_weights(model)

    toy.assert_same(
        ranks.run(case), routes.reference("fsdp2", Skipping(), 12, data=routed_batch, accumulate=2)
    )
