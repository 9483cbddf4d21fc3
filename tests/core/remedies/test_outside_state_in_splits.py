"""The parts of a batch leave the state outside the model as the whole batch would, or are refused."""

from collections import deque

import numpy as np
import pytest
import torch
import torchmetrics

import keepstep
from keepstep.loop import Guarded
from support import toy
from support.outside_state import STATES, STEPS, History, Meter, Queue, Ring, allocate_too_much, train


def split(update, has_limit=True):
    model = toy.Net()

    def loss(x):
        update(x)
        if has_limit and len(x) > toy.BATCH // 2:
            allocate_too_much()
        return toy.error(model(x), x)

    return train(model, loss, fault=toy.Fault(), weight="samples")


def test_the_parts_of_a_batch_add_up_to_its_totals_and_rows():
    totals = {"rows": 0, "sum": 0.0, "firsts": []}

    def update(x):
        totals["rows"] += len(x)
        totals["sum"] += x.sum().item()
        totals["firsts"] += x[:, 0].tolist()

    torch.testing.assert_close(split(update), toy.reference(STEPS, 1))
    rows = torch.cat([toy.batch(step) for step in range(STEPS)])
    assert totals == {
        "rows": len(rows),
        "sum": pytest.approx(rows.sum().item()),
        "firsts": rows[:, 0].tolist(),
    }


@pytest.mark.parametrize("kind", [each for each in STATES if each not in (History, Queue)])
def test_a_split_leaves_it_as_the_whole_batch_would(kind):
    state = kind()
    split(state.update, has_limit=False)
    expected = state.read()
    state = kind()
    split(state.update)
    assert state.read() == pytest.approx(expected)


def test_a_declaration_lets_a_queue_see_each_part_once_and_no_probe():
    sizes = deque(maxlen=100)
    with pytest.warns(UserWarning, match="only its parts' values of: sizes"):
        weights = split(lambda x: sizes.append(float(len(x))))
    torch.testing.assert_close(weights, toy.reference(STEPS, 1))
    assert list(sizes) == [toy.BATCH // 2] * 2 * STEPS


def test_records_that_each_part_adds_do_not_stop_a_split():
    rows = []
    by_key = {}

    def update(x):
        rows.append({"samples": len(x)})
        by_key.update(dict.fromkeys(x[:, 0].tolist(), 1))

    torch.testing.assert_close(split(update), toy.reference(STEPS, 1))
    assert sum(each["samples"] for each in rows) == STEPS * toy.BATCH
    assert list(by_key) == torch.cat([toy.batch(step) for step in range(STEPS)])[:, 0].tolist()


def test_a_total_that_is_added_to_in_place_stays_the_same_tensor():
    def train_with(total):
        split(lambda x: total.add_(x.sum()))

    train_with(total := torch.zeros(()))
    torch.testing.assert_close(total, sum(toy.batch(step).sum() for step in range(STEPS)))


@pytest.mark.parametrize("is_on_the_model", [True, False])
def test_a_count_to_which_some_parts_add_nothing(is_on_the_model):
    model = toy.Net()
    holder = model if is_on_the_model else Ring()
    holder.hits = 0

    def evaluate(x):
        if len(x) > toy.BATCH // 2:
            allocate_too_much()
        holder.hits += int((x[:, 0] > 4).sum())

    with Guarded(model) as guarded:
        guarded.evaluate(evaluate, torch.arange(8.0)[:, None])
    assert holder.hits == 3


def test_an_evaluation_counts_each_row_once():
    model = toy.Net()
    seen = {"rows": 0, "outputs": []}

    def evaluate(x):
        seen["rows"] += len(x)
        if len(x) > toy.BATCH // 2:
            allocate_too_much()
        seen["outputs"] += model(x)[:, 0].tolist()

    with Guarded(model) as guarded, torch.no_grad():
        for step in range(3):
            guarded.evaluate(evaluate, toy.batch(step))
        expected = model(torch.cat([toy.batch(step) for step in range(3)]))[:, 0].tolist()
    assert seen == {"rows": 3 * toy.BATCH, "outputs": pytest.approx(expected, abs=1e-6)}


def evaluated(update, has_limit=True):
    model = toy.Net()

    def evaluate(x):
        if has_limit and len(x) > toy.BATCH // 2:
            allocate_too_much()
        update(model(x))

    with Guarded(model) as guarded, torch.no_grad():
        for step in range(3):
            guarded.evaluate(evaluate, toy.batch(step))


@pytest.mark.parametrize("counts_rows", [True, False])
def test_an_evaluations_meter(counts_rows):
    def run(has_limit):
        meter = Meter()
        evaluated(lambda y: meter.update(y.mean().item(), len(y) if counts_rows else 1), has_limit)
        return vars(meter)

    assert run(True) == pytest.approx(run(False))


def test_an_evaluations_confusion_matrix():
    def run(has_limit):
        matrix = np.zeros((toy.WIDTH, toy.WIDTH), int)
        evaluated(lambda y: np.add.at(matrix, (y.argmax(1).tolist(), y.argmin(1).tolist()), 1), has_limit)
        return matrix.tolist()

    assert run(True) == run(False)


@pytest.mark.parametrize(("kind", "name"), [(History, "losses"), (Queue, "features")])
def test_an_evaluation_whose_state_depends_on_the_cut_stops(kind, name):
    with pytest.raises(
        keepstep.OutOfMemoryError, match=f"{name} does not follow from its values for the parts"
    ):
        evaluated(kind().update)


@pytest.mark.parametrize("is_on_the_model", [True, False])
@pytest.mark.parametrize("rows", [slice(None), 0, -1])
def test_a_stash_that_begins_as_none(is_on_the_model, rows):
    model = toy.Net()
    holder = model if is_on_the_model else Ring()
    holder.stash = None

    def evaluate(x):
        if len(x) > toy.BATCH // 2:
            allocate_too_much()
        holder.stash = x[rows] * 2

    with Guarded(model) as guarded:
        guarded.evaluate(evaluate, toy.batch(0))
    torch.testing.assert_close(holder.stash, toy.batch(0)[rows] * 2)


@pytest.mark.parametrize("in_a_collection", [True, False])
def test_a_metric_that_is_no_part_of_the_model(in_a_collection):
    metric = torchmetrics.SumMetric()
    named = torchmetrics.MetricCollection([metric]) if in_a_collection else metric
    split(lambda x: named.update(len(x)))
    assert metric.compute() == STEPS * toy.BATCH


def test_two_lists_of_one_name():
    def recorder():
        means = []
        return lambda x: means.append(x.mean().item()), means

    first, first_means = recorder()
    second, second_means = recorder()
    split(lambda x: (first(x), second(x)))
    expected = pytest.approx([toy.batch(step).mean().item() for step in range(STEPS)], abs=1e-6)
    assert first_means == expected
    assert second_means == expected
