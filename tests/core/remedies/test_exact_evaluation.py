"""A split evaluation gives the whole batch's values, or stops."""

import time
import types
from functools import partial

import pytest
import torch
from torch.nn import functional

import keepstep
from keepstep.loop import Guarded
from support import losses
from support.faults import Memory


def report(model, batch):
    logits = model(batch["ids"])
    loss = functional.cross_entropy(logits.mT, batch["labels"])
    predicted = logits.argmax(-1)
    found = {
        "loss": loss,
        "perplexity": loss.exp(),
        "rmse": logits.square().mean().sqrt(),
        "max": logits.max(),
    }
    found |= {"total": float(loss) * len(logits), "rows": len(logits), "predicted": predicted, "version": 3}
    return found | {"by_class": predicted.flatten().bincount(minlength=12), "first": predicted[:, 0].tolist()}


def evaluated(compute, fraction):
    model = losses.Model()
    batch = losses.batch(0, rows=12)
    with torch.no_grad(), Memory() as measured:
        expected = compute(model, batch)
    with Guarded(model) as guarded, Memory(fraction * measured.peak):
        return guarded.evaluate(partial(compute, model), batch), expected


def test_each_value_of_an_evaluation_is_the_whole_batchs():
    torch.testing.assert_close(*evaluated(report, 0.4))


def test_an_evaluation_recovers_at_any_limit_that_has_room_for_two_samples():
    for percent in range(30, 100, 14):
        torch.testing.assert_close(*evaluated(losses.labels, percent / 100))


def test_an_evaluation_whose_value_depends_on_the_batch_size_stops():
    with pytest.raises(keepstep.OutOfMemoryError, match=r"its output\['loss'\] does not follow"):
        evaluated(lambda model, batch: {"loss": losses.in_batch_negatives(model, batch)}, 0.6)


def test_a_score_that_is_nearly_perfect_is_no_mean():
    def precision(model, batch):
        is_predicted = (model(batch["ids"])[..., 0] > -99) & ((batch["mask"] > 0) | (batch["other"] == 1))
        return {"precision": batch["mask"][is_predicted].float().mean()}

    with pytest.raises(keepstep.OutOfMemoryError, match=r"'precision'\] does not follow"):
        evaluated(precision, 0.6)


def in_parts(compute, batches, rows=4):
    """With room for so many rows."""

    def limited(batch):
        if len(batch["x"]) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory. (too many rows)")
        return compute(batch)

    with Guarded(torch.nn.Linear(1, 1)) as guarded:
        return [guarded.evaluate(limited, batch) for batch in batches]


def coins(seed, rows=8):
    guess, truth = torch.rand(2, rows, generator=torch.Generator().manual_seed(seed)) < 0.6
    return {"x": guess, "y": truth}


def accuracy(batch):
    return {"accuracy": (batch["x"] == batch["y"]).float().mean(), "any": batch["x"].long().max()}


@pytest.mark.parametrize("rows", [2, 3, 4])
def test_a_score_whose_parts_often_tie(rows):
    batches = [coins(seed, 5 + seed % 4) for seed in range(40)]
    torch.testing.assert_close(in_parts(accuracy, batches, rows), [*map(accuracy, batches)])


@pytest.mark.parametrize("seed", range(20))
def test_an_f1_score_is_the_batchs_own_or_is_refused(seed):
    def f1(batch):
        return {
            "f1": 2 * (batch["x"] & batch["y"]).sum() / (batch["x"].sum() + batch["y"].sum()).clamp(min=1)
        }

    try:
        found = in_parts(f1, [coins(seed)], 2 + seed % 3)
    except keepstep.OutOfMemoryError as error:
        assert "['f1'] does not follow" in str(error)
    else:
        torch.testing.assert_close(found, [f1(coins(seed))])


def test_a_later_batch_is_checked_too_and_the_error_says_what_to_set():
    def overlap(batch):
        return {"iou": (batch["x"] & batch["y"]).sum() / (batch["x"] | batch["y"]).sum()}

    truth = torch.rand(8, 64, generator=torch.Generator().manual_seed(0)) < 0.3
    cautious = {"x": truth & (torch.arange(64) % 3 > 0), "y": truth}
    torch.testing.assert_close(in_parts(overlap, [cautious]), [overlap(cautious)])
    told = r"(?s)in evaluation.*its output\['iou'\] does not follow.*Set the evaluation's batch size to 4"
    with pytest.raises(keepstep.OutOfMemoryError, match=told):
        in_parts(overlap, [cautious, cautious | {"x": cautious["x"] | (torch.arange(8)[:, None] < 2)}])


@pytest.mark.parametrize(
    "output",
    [
        lambda x: x - x.mean(0),
        lambda x: x.argsort(0),
        lambda x: torch.cat([x, -2 * x]),
        lambda x: x[:, None].repeat(1, int(x.max())),
        lambda x: types.SimpleNamespace(x=x),
    ],
    ids=["centred", "ranks", "stacked", "ragged", "an object"],
)
def test_rows_that_cannot_be_put_together(output):
    with pytest.raises(keepstep.OutOfMemoryError, match="its output does not follow"):
        in_parts(lambda batch: output(batch["x"]), [{"x": torch.tensor([3.0, 1, 4, 1, 5, 9, 2, 6])}])


def test_one_sample_allows_no_second_cut():
    with pytest.raises(keepstep.OutOfMemoryError, match=r"only one sample fits.*batch size to 1"):
        in_parts(accuracy, [coins(0)], 1)


def test_a_time_and_noise_stop_nothing():
    def compute(batch):
        return {
            "time": time.perf_counter(),
            "loss": (batch["x"] + torch.randn(batch["x"].shape)).square().mean(),
        }

    (found,) = in_parts(compute, [{"x": torch.ones(8, 1000)}])
    assert found["loss"] == pytest.approx(2, abs=0.1)


def test_a_prediction_that_rounding_changes_in_half_precision():
    def compute(batch):
        is_right = batch["x"].bfloat16() > 0.5
        if len(is_right) < 16:  # as a kernel for another shape may round
            is_right |= batch["x"] == 0.5
        return {"accuracy": is_right.float().mean()}

    scores = torch.rand(32, generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor(3), 0.5)
    torch.testing.assert_close(in_parts(compute, [{"x": scores}], 16), [compute({"x": scores})])
