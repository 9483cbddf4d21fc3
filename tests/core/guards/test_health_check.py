"""What HealthCheck must leave alone, and what it costs a healthy step."""

import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import keepstep
from keepstep._distributed import GroupCoordinator, late
from keepstep._tensors import are_finite, zero_unless
from keepstep.loop import Guarded
from support import engines, ranks, toy


def train(batches, loss=toy.error, engine="ddp", before_step=lambda model: None, **options):
    """Returns the weights and keepstep's warnings."""
    model, optimizer = engines.wrap(engine, toy.Net())
    with warnings.catch_warnings(record=True) as seen, Guarded(model, optimizer, **options) as guarded:
        warnings.simplefilter("always")
        for batch in guarded.batches(batches):
            guarded.backward(lambda x: loss(model(x), x), batch)
            before_step(model)
            guarded.step()
    return engines.full_weights(model), [
        str(each.message) for each in seen if "keepstep" in str(each.message)
    ]


def scaled(steps, loss, scale=2.0**16, fused=False, **options):
    model = toy.Net()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    with Guarded(model, optimizer, **options) as guarded:
        for step in range(steps):
            guarded.backward(lambda x: loss(model, x, scaler), toy.batch(step))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model, scaler


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("options", [{}, {"lockstep": {"skip_non_finite": True}}])
def test_a_loss_scalers_overflows_are_normal(fused, options, monkeypatch):
    def loss(model, x, scaler):
        with torch.autocast("cpu", torch.float16):
            return scaler.scale(toy.error(model(x), x))

    monkeypatch.setattr(late, "runs_ahead", lambda _: True)
    model, scaler = scaled(24, loss, 2.0**32, fused, **options)
    bare, _ = scaled(24, loss, 2.0**32, fused, health_check=False, **engines.UNCONNECTED)
    assert 2.0**8 < scaler.get_scale() < 2.0**22
    torch.testing.assert_close(model.state_dict(), bare.state_dict(), atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:keepstep")
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda loss: loss * torch.nan, "not been finite in 10 steps"),
        (lambda loss: loss + (loss * 0).sqrt(), "skipped 100 steps in a row(.|\n)*SqrtBackward"),
    ],
)
def test_a_scaler_that_skips_every_step_is_not(spoil, cause):
    with pytest.raises(keepstep.NonFiniteError, match=cause):
        scaled(110, lambda model, x, scaler: scaler.scale(spoil(toy.error(model(x), x))))


def test_a_gradient_that_the_user_mends_or_a_harmless_loss_does_not_stop_the_run():
    def mend(model):
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0)

    def case():
        batches = [toy.batch(step) for step in range(4)]
        _, mended = train(
            batches, lambda *each: (loss := toy.error(*each)) + (loss * 0).sqrt(), before_step=mend
        )
        return mended, *train(batches, lambda *each: toy.error(*each) + [0, torch.inf][ranks.rank()])

    for mended, weights, said in ranks.run(case):
        toy.assert_same([weights], toy.reference(4))
        assert mended == [] and said == ["keepstep: On rank 1, in batch 0: the loss is inf."]


def test_a_fault_that_does_not_come_back_is_reported_by_what_is_known():
    def case():
        faults = [torch.nan] * ranks.rank()
        train([toy.batch(0)] * 2, lambda *each: toy.error(*each) * (faults.pop() if faults else 1))

    for error in ranks.errors(case):
        assert "rank 1      batch 0: the loss is nan" in error and "did not come back" in error, error
        assert "it is in head.bias, head.weight" in error and "skip_non_finite" not in error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.cfloat])
def test_gradients_are_cleared_or_kept_bit_for_bit_with_no_sync(dtype):
    good = torch.full((300, 4), 6e4, dtype=dtype).T
    values = [good.clone(), torch.tensor([torch.nan, torch.inf], dtype=dtype), torch.empty(0, dtype=dtype)]
    assert are_finite(values).tolist() == [True, False, True]
    zero_unless(torch.tensor(True), values)
    assert values[0].equal(good)
    zero_unless(torch.tensor(False), values)
    assert not any(each.any() for each in values)


def test_repeats_in_a_dataset_and_a_second_epoch_are_not_shared_samples():
    def case():
        rows = toy.batch(0, 0, 16)
        sampler = DistributedSampler(rows, 2, ranks.rank())
        epochs = [
            x
            for epoch in range(4)
            if not sampler.set_epoch(epoch)
            for x in DataLoader(rows, 4, sampler=sampler)
        ]
        repeats = rows[torch.randint(16, (64,), generator=torch.Generator().manual_seed(ranks.rank()))]
        padded = [*(toy.batch(step) for step in range(3)), toy.batch(0, 0) if ranks.rank() else toy.batch(9)]
        return [train(batches)[1] for batches in (epochs, repeats.split(8), padded, [toy.batch(0, 0)] * 3)]

    assert ranks.run(case) == [[[]] * 4] * 2


def test_samplers_with_different_seeds_are_named_although_no_sample_has_met_yet():
    def case():
        rows = toy.batch(0, 0, 4000)
        sampler = DistributedSampler(rows, 2, ranks.rank(), seed=ranks.rank())
        return train(DataLoader(rows, 500, sampler=sampler))[1]

    (warning,), _ = ranks.run(case)
    assert "seed 0 on rank 0 and seed 1 on rank 1" in warning


@pytest.mark.current
def test_a_clip_that_cannot_work_under_zero_is_refused():
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    for error in ranks.errors(lambda: train([toy.batch(0)], engine="zero2", before_step=clip)):
        assert error.startswith("ConfigurationError") and "Set gradient_clipping" in error, error


def test_a_healthy_step_has_no_more_exchanges_and_reads_only_older_values(monkeypatch):
    monkeypatch.setattr(late, "runs_ahead", lambda _: True)

    def case():
        now = [0]
        ages = []
        votes = []
        init = late.LateValues.__init__
        read = late.LateValues.read
        vote = GroupCoordinator.all_reduce
        monkeypatch.setattr(
            late.LateValues, "__init__", lambda s, v: init(s, v) or vars(s).update(made=now[0])
        )
        monkeypatch.setattr(
            late.LateValues, "read", lambda s: ages.append((now[0], now[0] - s.made)) or read(s)
        )
        monkeypatch.setattr(GroupCoordinator, "all_reduce", lambda *a: votes.append(now[0]) or vote(*a))

        def batches():
            for now[0] in range(21):
                yield toy.batch(now[0])

        train(batches(), health_check=False, exact_resume=False, hang_report={"check_drift_every": None})
        without = [n for n in votes if 0 < n < 20]
        votes.clear()
        train(batches())
        return [n for n in votes if 0 < n < 20] == without, min(age for step, age in ages if step < 20)

    assert ranks.run(case) == [(True, 1)] * 2
