"""The healthy path caches what it has seen. None of that may go stale unnoticed."""

import pytest
import torch
from torch import nn

import keepstep
from keepstep.loop import Guarded
from support import engines, ranks, routes, toy


def trained(loss, fails_at=None, steps=6, between=None, batch=toy.batch):
    torch.manual_seed(0)
    model, failing = nn.Sequential(nn.Linear(toy.WIDTH, 1)), {fails_at}
    model.register_buffer("large", torch.zeros(5000))

    def compute(part):
        value = loss(model, part, step)
        if step in failing:
            failing.clear()
            raise torch.OutOfMemoryError
        return value

    with Guarded(model, toy.sgd(model.parameters())) as guarded:
        for step in range(steps):
            if between:
                between(model, step)
            guarded.backward(compute, batch(step))
            guarded.step()
    return model.state_dict()


def assert_a_retry_changes_nothing(loss, fails_at, **options):
    torch.testing.assert_close(trained(loss, fails_at, **options), trained(loss, **options))


@pytest.mark.parametrize(
    "change",
    [
        lambda x, step: x.data.mul_(2),
        lambda x, step: x.numpy().__imul__(2),
        lambda x, step: step % 2 or x.mul_(2),
    ],
)
def test_a_batch_that_is_changed_in_any_way_from_the_start(change):
    def loss(model, x, step):
        change(x, step)
        return model(x).square().mean()

    assert_a_retry_changes_nothing(loss, 4)


def test_an_array_that_is_changed_in_place():
    def loss(model, batch, _):
        batch["x"] *= 2
        return model(torch.from_numpy(batch["x"])).square().mean()

    assert_a_retry_changes_nothing(loss, 4, batch=lambda step: {"x": toy.batch(step).numpy()})


def test_a_constant_buffer_that_begins_to_change_with_no_trace():
    def loss(model, x, step):
        if step >= 3:
            model.large.data.add_(len(x))
        return model(x).square().mean()

    with pytest.raises(keepstep.BatchError, match=r"Sequential\.large was constant"):
        trained(loss, 4)
    assert_a_retry_changes_nothing(loss, 68, steps=70)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(()))

    def forward(self, x):
        assert self.training
        self.rows += len(x)
        return x


def test_an_inserted_module_is_woken_and_its_buffers_are_restored():
    assert_a_retry_changes_nothing(
        lambda model, x, _: model(x).square().mean(),
        4,
        between=lambda model, step: step == 2 and model.insert(0, Counting().eval()),
    )


@pytest.mark.parametrize(
    ("engine", "options"), [("ddp", {}), ("ddp", {"find_unused_parameters": True}), ("fsdp2", {})]
)
def test_a_block_that_is_frozen_after_wrapping_trains_once_it_thaws(engine, options):
    def case():
        model, optimizer = engines.wrap(engine, net := routes.Skipping(), **options)
        net.blocks[1].requires_grad_(False)
        with Guarded(model, optimizer) as guarded:
            for step in range(12):
                net.blocks[1].requires_grad_(step >= 4)
                batch = routes.routed_batch(step)
                guarded.backward(lambda x: toy.error(model(x), x) / 2, batch, accumulate=not step % 2)
                if step % 2:
                    guarded.step()
        return engines.full_weights(model)

    results, net = ranks.run(case), routes.Skipping()
    optimizer = toy.sgd(net.parameters())
    for step in range(12):
        net.blocks[1].requires_grad_(step >= 4)
        for x in (routes.routed_batch(step, rank) for rank in range(2)):
            (toy.error(net(x), x) / 4).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    toy.assert_same(results, {name: parameter.detach() for name, parameter in net.named_parameters()})
