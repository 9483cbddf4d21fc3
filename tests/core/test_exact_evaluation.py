"""A split evaluation gives the whole batch's values, or stops."""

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
    loss, predicted = functional.cross_entropy(logits.mT, batch["labels"]), logits.argmax(-1)
    found = {
        "loss": loss,
        "perplexity": loss.exp(),
        "rmse": logits.square().mean().sqrt(),
        "max": logits.max(),
    }
    found |= {"total": float(loss) * len(logits), "rows": len(logits), "predicted": predicted, "version": 3}
    return found | {"by_class": predicted.flatten().bincount(minlength=12), "first": predicted[:, 0].tolist()}


def evaluated(compute, fraction):
    model, batch = losses.Model(), losses.batch(0, rows=12)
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
