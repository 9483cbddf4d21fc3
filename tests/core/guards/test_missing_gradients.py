"""Lockstep fills in for missing gradients. Those that are missing by mistake must not go unnoticed."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import keepstep
from keepstep.loop import Guarded
from support import engines, ranks, toy

ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3")


class Checkpointed(toy.Net):
    """The batch needs no gradient, so a reentrant checkpoint cuts off the blocks and leaves the head."""

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return self.head(x)


def plain_loss(model, x, step):
    return toy.error(model(x), x)


def train(engine, net, steps, loss=plain_loss, before_step=lambda step: None, **options):
    """Returns the weights and keepstep's warnings."""
    model, optimizer = engines.wrap(engine, net, **options)
    with warnings.catch_warnings(record=True) as said, Guarded(model, optimizer) as guarded:
        warnings.simplefilter("always")
        for step in range(steps):
            before_step(step)
            guarded.backward(lambda x, step=step: loss(model, x, step), toy.batch(step))
            guarded.step()
    messages = [str(warning.message) for warning in said]
    return engines.full_weights(model), [message for message in messages if message.startswith("keepstep")]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_reentrant_checkpoint_that_cuts_off_parameters_stops_the_first_step(engine):
    def case():
        started = []
        with pytest.raises(keepstep.NoGradientError, match=r"(?s)blocks\.0\.up\.weight.*use_reentrant=False"):
            train(engine, Checkpointed(), 3, before_step=started.append)
        return started

    assert ranks.run(case) == [[0], [0]]


def test_a_checkpoint_that_is_cut_off_late_in_the_run_is_found_too():
    def loss(model, x, step):
        return toy.error(model(x.clone().requires_grad_(step < 12)), x)

    for error in ranks.errors(lambda: train("ddp", Checkpointed(), 15, loss)):
        assert error.startswith("NoGradientError") and "test_missing_gradients.py:" in error


@pytest.mark.parametrize("engine", ENGINES)
def test_a_frozen_tower_in_a_reentrant_checkpoint_is_fine(engine):
    def frozen(kind):
        net = kind()
        net.blocks.requires_grad_(False)
        return net

    weights, said = zip(*ranks.run(lambda: train(engine, frozen(Checkpointed), 3)), strict=True)
    toy.assert_same(weights, toy.reference(3, model=frozen(toy.Net)))
    assert said == ([], [])


class WithSpareHeads(toy.Net):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(toy.WIDTH, toy.WIDTH, bias=False)
        self.rare = nn.Linear(toy.WIDTH, toy.WIDTH)
        self.frozen = nn.Linear(toy.WIDTH, toy.WIDTH).requires_grad_(False)

    def forward(self, x, is_rare):
        output = super().forward(x)
        if is_rare:
            return self.rare(output)
        return output


@pytest.mark.parametrize("engine", ENGINES)
def test_a_parameter_that_no_rank_uses_gets_one_warning(engine):
    steps = 4 if engine == "ddp" else 12  # a short run is judged at its end

    def loss(model, x, step):
        return toy.error(model(x, is_rare=(step, ranks.rank()) == (3, 1)), x)

    said = [
        text for _, texts in ranks.run(lambda: train(engine, WithSpareHeads(), steps, loss)) for text in texts
    ]
    assert len(said) == 1 and said[0].endswith(f"in the first {min(steps, 10)} batches: spare.weight.")


@pytest.mark.parametrize(
    ("steps", "loss"),
    [(100, lambda model, x, step: None), (3, lambda model, x, step: toy.error(model(x), x).detach())],
)
def test_a_run_with_no_loss_at_all_stops_early(steps, loss):
    def case():
        started = []
        with pytest.raises(keepstep.NoGradientError, match="No rank has had a loss"):
            train("ddp", toy.Net(), steps, loss, started.append)
        return len(started)

    assert ranks.run(case) == [min(steps, 10)] * 2


@pytest.mark.current
@pytest.mark.parametrize(
    "options",
    [{"accumulate": 1}, {"accumulate": 2}, {"accumulate": 2, "offload_optimizer": {"device": "cpu"}}],
)
def test_zero2_skips_batches_for_which_no_rank_has_a_loss(options):
    empty = (0, 3, 4, 5)
    accumulate = options["accumulate"]

    def loss(model, x, step):
        return None if step in empty else toy.error(model(x), x)

    weights = [weights for weights, _ in ranks.run(lambda: train("zero2", toy.Net(), 8, loss, **options))]
    steps = [[toy.batch(step, rank) for rank in range(2) if step not in empty] for step in range(8)]
    toy.assert_same(weights, toy.uneven_reference(steps, accumulate=accumulate, divisor=accumulate))


def test_a_loss_that_is_detached_late_in_the_run_stops_it():
    def loss(model, x, step):
        return toy.error(model(x), x) if step < 12 else toy.error(model(x), x).detach()

    for error in ranks.errors(lambda: train("ddp", toy.Net(), 30, loss)):
        assert error.startswith("NoGradientError") and "in 11 passes in a row" in error


def test_a_block_that_is_compiled_in_place_does_not_hide_its_checkpoint():
    def case():
        net = Checkpointed()
        for block in net.blocks:
            block.compile(backend="eager")
        train("ddp", net, 2)

    assert all(e.startswith("NoGradientError") and "use_reentrant=False" in e for e in ranks.errors(case))


def test_a_subclass_of_the_checkpoint_function_keeps_its_own_backward():
    class Doubling(torch.utils.checkpoint.CheckpointFunction):
        @staticmethod
        def backward(ctx, gradient):
            return None, None, 2 * gradient

    x = torch.ones(1, requires_grad=True)
    with Guarded(nn.Identity()) as guarded:
        guarded.backward(lambda _: Doubling.apply(torch.clone, False, x).sum(), x.detach())
    assert x.grad.item() == 2 and "apply" not in vars(torch.utils.checkpoint.CheckpointFunction)
