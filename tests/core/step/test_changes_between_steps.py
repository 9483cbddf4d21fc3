"""The healthy path caches what it has seen. None of that may go stale unnoticed."""

import pytest
import torch
from torch import nn

import keepstep
from keepstep._step.state.model import buffers
from keepstep.loop import Guarded
from support import engines, ranks, routes, toy
from support.faults import FailAllocation


def trained(loss, fails_at=None, steps=6, between=None, batch=toy.batch, window=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(toy.WIDTH, 1))
    failing = {fails_at}
    model.register_buffer("large", torch.zeros(4096))
    model.register_buffer("small", torch.zeros(()))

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
            guarded.backward(compute, batch(step), accumulate=(accumulate := (step + 1) % window > 0))
            if not accumulate:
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


@pytest.mark.parametrize(
    "fields",
    [
        lambda x: (x, x),
        lambda x: torch.cat([x, x], 1).unfold(1, toy.WIDTH, 3).unbind(1)[1:],
        lambda x: (x.detach(), x[:, 2:3].expand_as(x)),
        lambda x: (x.numpy(),) * 2,
        lambda x: (torch.from_numpy(x.numpy()), torch.from_numpy(x.numpy()[:, :1])),
    ],
)
def test_fields_that_share_memory_still_do_in_a_retry(fields):
    def loss(model, batch, _):
        inputs, targets = map(torch.as_tensor, batch)
        inputs *= 0.5
        return (model(inputs) - targets).square().mean()

    assert_a_retry_changes_nothing(loss, 4, batch=lambda step: fields(toy.batch(step)))


@pytest.mark.parametrize("factor", [1, 2])
def test_overlapping_columns_of_a_whole_data_set(factor):
    def weights(fails_at):
        corpus = torch.randn(toy.BATCH, 2**17, generator=torch.Generator().manual_seed(0))

        def batch(step):
            return corpus[:, step : step + toy.WIDTH], corpus[:, step + 1 : step + 1 + toy.WIDTH]

        def loss(model, pair, _):
            assert pair[0].untyped_storage().data_ptr() == corpus.data_ptr()
            return (model(pair[0].mul_(factor) / 64) - pair[1]).square().mean()

        return trained(loss, fails_at, 3, batch=batch)

    torch.testing.assert_close(weights(1), weights(None))


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize(
    "change", [lambda x: x.mul_(2), lambda x: x.data.mul_(2), lambda x: x.numpy().__imul__(2)]
)
def test_a_batch_that_is_first_changed_late(change, window):
    def loss(model, x, step):
        if step in (3, 4):
            change(x)
        return model(x).square().mean()

    assert_a_retry_changes_nothing(loss, 4, window=window)


def test_a_loader_may_put_each_batch_in_the_same_memory():
    memory = torch.empty(toy.BATCH, toy.WIDTH)
    assert_a_retry_changes_nothing(scaled_loss, 5, window=3, batch=lambda step: memory.copy_(toy.batch(step)))


def test_a_change_to_a_batch_of_which_there_is_no_copy_is_named():
    def loss(model, x, step):
        return model(x.mul_(2).to_dense()).mean()

    with pytest.raises(keepstep.BatchError, match="batch was changed in place"):
        trained(loss, 3, batch=lambda step: toy.batch(step).to_sparse())


@pytest.mark.parametrize("change", [lambda each: each.add_(1), lambda each: each.data.add_(1)])
def test_a_constant_buffer_past_the_limit_is_watched_but_not_copied(change, monkeypatch):
    def loss(model, x, step):
        if step >= 4:
            change(model.large)
        return scaled_loss(model, x, step)

    monkeypatch.setattr(buffers, "CONSTANT_BYTES", 0)
    assert_a_retry_changes_nothing(loss, 2, steps=4)
    with pytest.raises(keepstep.BatchError, match=r"Sequential\.large, of which there is no copy"):
        trained(loss, 4)
    assert_a_retry_changes_nothing(loss, 9, steps=10)


def test_a_constant_buffer_that_begins_to_change_with_no_trace():
    def loss(model, x, step):
        if step >= 3:
            model.large.data.add_(len(x))
        return model(x).square().mean()

    with pytest.raises(keepstep.BatchError, match=r"Sequential\.large was constant"):
        trained(loss, 4)
    assert_a_retry_changes_nothing(loss, 9, steps=10)


def scaled_loss(model, x, _):
    return model(x).square().mean() / (1 + float(model.small + model.large[0]))


@pytest.mark.parametrize("fails_at", [2, 5])
@pytest.mark.parametrize(
    "change",
    [
        lambda model, step: model.small.data.add_(1),
        lambda model, step: setattr(model.small, "data", torch.tensor(float(step))),
        lambda model, step: model.large.add_(1),
    ],
)
def test_a_buffer_that_is_changed_between_the_batches_of_a_window(change, fails_at):
    assert_a_retry_changes_nothing(scaled_loss, fails_at, between=change, window=3)


@pytest.mark.parametrize("fails_at", [2, 5, 8])
@pytest.mark.parametrize("change", [lambda values: values + 1, lambda values: values.roll(1)])
def test_a_large_buffer_that_is_changed_with_no_trace_inside_a_window(change, fails_at):
    def between(model, step):
        model.large.data.copy_(change(model.large) if step else torch.arange(4096) < 100)

    assert_a_retry_changes_nothing(scaled_loss, fails_at, steps=9, between=between, window=3)


def test_a_failure_while_the_buffers_are_copied_loses_no_earlier_batchs_change():
    def rows_counted(nth):
        model = nn.Sequential(Counting(), nn.Linear(toy.WIDTH, 1))
        with Guarded(model) as guarded:
            guarded.backward(lambda x: model(x).mean(), toy.batch(0), accumulate=True)
            model[0].rows += 100
            batch = toy.batch(1)
            with FailAllocation(nth):
                guarded.backward(lambda x: model(x).mean(), batch)
        return int(model[0].rows)

    assert [rows_counted(nth) for nth in range(1, 6)] == [116] * 5


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:.*quantize", "ignore:Sparse")
@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.quantize_per_tensor(torch.ones(8192), 0.1, 0, torch.qint8),
        lambda: torch.ones(8192, dtype=torch.complex64).conj(),
        lambda: torch.ones(8192, dtype=torch.complex32),
        lambda: torch.eye(100).to_sparse_csr(),
        lambda: torch.ones(8192, 2, dtype=torch.float64)[:, 0],
    ],
)
def test_an_unusual_buffer_does_not_disturb_a_window(build):
    def between(model, step):
        if step == 0:
            model.register_buffer("unusual", build())

    found, expected = (trained(scaled_loss, at, between=between, window=3) for at in (2, None))
    torch.testing.assert_close(found["0.weight"], expected["0.weight"])


def test_each_allocation_of_a_batch_that_leaves_its_window_open_may_fail():
    def case():
        net = nn.Linear(toy.WIDTH, 1)
        net.register_buffer("small", torch.zeros(8))
        model, _ = engines.wrap("ddp", net)
        gradients = []
        nth = 0
        is_past_the_end = torch.zeros(())
        while not is_past_the_end:
            batch = toy.batch(0)
            nth = nth + 1
            engines.rebuild_buckets(model)
            with Guarded(model) as guarded:
                with FailAllocation(nth if ranks.rank() else -1) as mode:
                    guarded.backward(lambda x: model(x).mean(), batch, accumulate=True)
                guarded.backward(lambda x: model(x).mean(), batch)
            gradients.append(net.weight.grad.clone())
            net.zero_grad()
            torch.distributed.all_reduce(is_past_the_end.fill_(mode.remaining > 0))
        return gradients

    gradients = ranks.run(case)[0]
    expected = sum(toy.batch(0, rank).mean(0, True) for rank in range(2))
    assert len(gradients) > 5
    torch.testing.assert_close(gradients, [expected] * len(gradients))


def test_evaluation_recovers_when_training_changes_a_large_buffer_with_no_trace():
    model = nn.Linear(toy.WIDTH, 1)
    fault = toy.Fault("eval", 3, ranks=(0,))
    model.register_buffer("large", torch.zeros(4096))

    def loss(x):
        model.large.data.add_(1)
        return model(x).mean()

    with Guarded(model) as guarded:
        for fault.now in range(4):
            for _ in range(2):
                found = guarded.evaluate(lambda x: fault.visit("eval") or x + model.large[0], toy.batch(0))
            guarded.backward(loss, toy.batch(0))
    assert fault.fired and torch.equal(found, toy.batch(0) + 3)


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

    results = ranks.run(case)
    expected = toy.freezing_reference(
        routes.Skipping(), lambda step: step >= 4, 12, data=routes.routed_batch, accumulate=2
    )
    toy.assert_same(results, expected)


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp2", "zero1", "zero2", "zero3"))
def test_a_block_that_is_frozen_in_the_middle_of_training_stops_learning(engine):
    def plain_sgd(parameters):
        """ZeRO gives a frozen parameter zeros, which momentum would tell from no gradient."""
        return torch.optim.SGD(parameters, lr=0.05)

    def case():
        model, optimizer = engines.wrap(engine, net := routes.Skipping(), optimizer=plain_sgd)
        with Guarded(model, optimizer) as guarded:
            for step in range(9):
                net.blocks[1].requires_grad_(not 3 <= step < 7)
                guarded.backward(lambda x: toy.error(model(x), x), routes.routed_batch(step))
                guarded.step()
        return engines.full_weights(model)

    results = ranks.run(case)
    expected = toy.freezing_reference(
        routes.Skipping(), lambda step: not 3 <= step < 7, 9, data=routes.routed_batch, optimizer=plain_sgd
    )
    toy.assert_same(results, expected)
