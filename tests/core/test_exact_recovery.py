"""Whatever the loss, a recovery ends on the weights of a run that had enough memory."""

import contextlib
import itertools
import random
from functools import partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import keepstep
from keepstep.loop import Guarded
from support import losses
from support.faults import Memory
from support.losses import RECOMPUTED, SPLIT, assert_recovers, remedy


@pytest.mark.parametrize("name", [*SPLIT, *RECOMPUTED])
def test_each_kind_of_loss_gets_the_remedy_that_is_exact_for_it(name):
    metrics = assert_recovers((SPLIT | RECOMPUTED)[name])
    assert remedy(metrics) == ("split" if name in SPLIT else "recomputed")


@settings(max_examples=15, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    name=st.sampled_from([*SPLIT, *RECOMPUTED]),
    rows=st.lists(st.integers(1, 9), min_size=4, max_size=4),
    length=st.integers(20, 40),
    fraction=st.floats(0.6, 0.9),
    window=st.integers(1, 2),
    seed=st.integers(0, 99),
)
def test_any_loss_on_batches_of_any_shape(name, rows, length, fraction, window, seed):
    rows = [n + n % 2 * (name == "stacked pairs") for n in [max(*rows, 4), *rows[1:]]]

    def data(step):
        return losses.batch(step, seed, rows[step], length)

    assert_recovers((SPLIT | RECOMPUTED)[name], fraction, data=data, steps=4, window=window)


def test_a_count_that_the_first_batches_do_not_show():
    def data(step):
        batch = losses.batch(step)
        return batch if step > 3 else batch | {"labels": batch["ids"], "mask": torch.ones_like(batch["ids"])}

    assert remedy(assert_recovers(losses.shifted, data=data, steps=6)) == "split"


def test_a_count_that_no_field_shows_is_caught_by_its_divisor():
    def loss(model, batch):
        each, is_counted = losses.each_token(model, batch), batch["ids"] < 9
        return each[is_counted].mean()

    def data(step):
        return losses.batch(step) | ({} if step > 3 else {"ids": losses.batch(step)["ids"] % 9})

    assert remedy(assert_recovers(loss, data=data, steps=6)) == "recomputed"


def test_a_blind_first_step_is_recomputed_and_a_later_one_is_split():
    def preference(model, batch):
        with torch.no_grad():
            reference = losses.each_token(start, batch).mean(1)
        chosen, rejected = (losses.each_token(model, batch).mean(1) - reference).chunk(2)
        return -functional.logsigmoid(5 * (rejected - chosen)).mean()

    start = losses.Model()
    assert remedy(assert_recovers(preference, steps=1)) == "recomputed"
    assert "split" in remedy(assert_recovers(preference, steps=14))


@pytest.mark.parametrize("has_zero_factor", [False, True])
def test_a_term_that_joins_after_a_warm_up(has_zero_factor):
    def loss(model, batch):
        logits = model(batch["ids"])
        value = functional.cross_entropy(logits.mT, batch["labels"])
        if batch["step"] > 3 or has_zero_factor:
            return value + float(batch["step"] > 3) * logits.softmax(-1).mean((0, 1)).square().sum()
        return value

    metrics = assert_recovers(loss, data=lambda step: losses.batch(step) | {"step": step}, steps=6)
    assert remedy(metrics) == "recomputed"


def test_a_mean_that_turns_into_a_sum():
    def loss(model, batch):
        total = (losses.each_token(model, batch) * batch["mask"]).sum()
        return total / (batch["mask"].sum() if batch["step"] < 4 else torch.tensor(100))

    assert_recovers(loss, data=lambda step: losses.batch(step) | {"step": step}, steps=6)


class Stateful(losses.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.teacher = nn.BatchNorm1d(24), nn.Linear(losses.WIDTH, losses.VOCABULARY)
        self.teacher.requires_grad_(False), self.norm.requires_grad_(False)
        self.register_buffer("count", torch.zeros(()))
        self.seen = {"batches": 0}
        self.steps, self.center, self.total = 0, torch.zeros(losses.VOCABULARY), 0.0


def batch_norm(model, batch):
    return functional.cross_entropy(model.norm(model(batch["ids"])).mT, batch["labels"])


def momentum_teacher(model, batch, through_data=False):
    with torch.no_grad():
        weight = model.teacher.weight
        (weight.data if through_data else weight).lerp_(model.head.weight, 0.3)
    return functional.mse_loss(model(batch["ids"]), model.teacher(model.embed(batch["ids"])).detach())


def counter_in_a_buffer(model, batch):
    model.count += 1
    return losses.labels(model, batch) * model.count / 5


def counter(model, batch):
    model.steps += 1
    return losses.labels(model, batch) * min(1, model.steps / 5)


def counter_in_a_dict(model, batch):
    model.seen["batches"] += 1
    return losses.labels(model, batch) * model.seen["batches"] / 5


def running_center(model, batch):
    logits = model(batch["ids"]) - model.center
    model.center.lerp_(logits.detach().mean((0, 1)), 0.5)
    return functional.cross_entropy(logits.mT, batch["labels"])


STATEFUL = [batch_norm, momentum_teacher, partial(momentum_teacher, through_data=True)]
STATEFUL += [counter_in_a_buffer, counter, counter_in_a_dict, running_center]


@pytest.mark.parametrize("loss", STATEFUL)
@pytest.mark.parametrize(("from_step", "window"), [(0, 1), (3, 2)])
@pytest.mark.in_ci(window=[2])
def test_a_step_that_moves_state_moves_it_once(loss, from_step, window):
    metrics = assert_recovers(loss, 0.7, from_step, build=Stateful, steps=4, window=window)
    assert remedy(metrics) == "recomputed"


def test_an_initialization_from_the_first_batch_is_made_again():
    def loss(model, batch):
        if not hasattr(model, "is_ready"):
            model.is_ready = True
            model.count.fill_(batch["weights"].sum())
        return losses.labels(model, batch) * model.count / 5

    assert_recovers(loss, build=Stateful)


def test_a_loop_over_the_samples_is_split():
    def loss(model, batch):
        return sum(row.mean().sqrt() for row in losses.each_token(model, batch)) / len(batch["ids"])

    assert remedy(assert_recovers(loss)) == "split"


def test_running_totals_that_do_not_steer_the_loss_are_the_whole_batches():
    def loss(model, batch):
        model.steps += 1
        value = losses.labels(model, batch)
        model.total += float(value.detach())
        return value

    model, metrics = losses.train(loss, Stateful, memory=Memory(0.6 * losses.need(loss, Stateful)))
    assert (remedy(metrics), model.steps) == ("split", 3)
    assert model.total == pytest.approx(losses.train(loss, Stateful)[0].total)


def test_a_hook_that_clamps_a_gradient_is_not_split():
    def build():
        model = losses.Model()
        model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return model

    assert remedy(assert_recovers(losses.labels, build=build)) == "recomputed"


def test_a_loss_that_is_slipped_into_backward_is_not_split():
    class WithAuxiliaryLoss(torch.autograd.Function):
        forward = staticmethod(lambda _, x, loss: x.clone())
        backward = staticmethod(lambda _, gradient: (gradient, torch.ones(())))

    def loss(model, batch):
        logits = model(batch["ids"])
        return WithAuxiliaryLoss.apply(logits, logits.mean((0, 1)).square().sum()).square().mean()

    assert remedy(assert_recovers(loss)) == "recomputed"


def test_state_that_cannot_be_put_back_stops_the_job():
    def loss(model, batch):
        return losses.labels(model, batch) * next(calls)

    calls = itertools.count(1)
    with pytest.raises(keepstep.OutOfMemoryError, match="another loss each time"):
        assert_recovers(loss)


@pytest.mark.parametrize(
    "data", [partial(losses.batch, rows=1, length=200), lambda step: losses.batch(step) | {"graph": object()}]
)
def test_a_batch_that_cannot_be_cut_is_recomputed(data):
    assert assert_recovers(losses.labels, data=data)["recomputed_blocks"]


def test_no_more_blocks_are_recomputed_than_it_takes():
    deep = partial(losses.Model, 8)
    counts = [
        assert_recovers(losses.two_counts, f, build=deep)["recomputed_blocks"] for f in (0.95, 0.7, 0.45)
    ]
    assert counts == sorted(set(counts)) and counts[0] == 1 and counts[-1] < 8


def test_blocks_are_taken_back_one_by_one():
    deep = partial(losses.Model, 24)
    found, settled = (
        assert_recovers(losses.two_counts, 0.88, build=deep, steps=n)["recomputed_blocks"] for n in (1, 14)
    )
    assert found % 3 == 0 and found - 3 < settled < found


class Noisy(losses.Model):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.up = nn.Sequential(layer.up, nn.BatchNorm1d(24), nn.Dropout())


def test_recomputing_keeps_random_numbers_and_buffers():
    assert remedy(assert_recovers(losses.labels, build=Noisy)) == "recomputed"


def test_recomputing_composes_with_a_split():
    metrics = assert_recovers(losses.labels, 0.3, data=partial(losses.batch, rows=2, length=200))
    assert remedy(metrics, rows=2) == "split and recomputed"


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_recomputing_composes_with_the_users_checkpointing(is_reentrant):
    def build():
        model = losses.Model(6)
        for layer in model.layers[:2]:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=is_reentrant)
        return model

    assert remedy(assert_recovers(losses.two_counts, 0.7, build=build)) == "recomputed"


@pytest.mark.parametrize("part", ["whole", "blocks"])
@pytest.mark.parametrize(("loss", "expected"), [(losses.labels, "split"), (losses.two_counts, "recomputed")])
@pytest.mark.in_ci(part=["whole"], expected=["recomputed"])
def test_both_compose_with_torch_compile(part, loss, expected):
    def build():
        model = losses.Model()
        for module in [model] if part == "whole" else model.layers:
            module.compile(backend="aot_eager")
        return model

    def failing(model, batch):
        value = loss(model, batch)
        if value.requires_grad and failures and failures.pop():
            raise torch.OutOfMemoryError
        return value

    failures = [True] * (1 if expected == "split" else 2) + [False]
    model, metrics = losses.train(failing, build, memory=contextlib.nullcontext())
    assert remedy(metrics) == expected
    torch.testing.assert_close(model.state_dict(), losses.train(loss)[0].state_dict())


@pytest.mark.parametrize("name", ["shifted labels", "a mask", "load balancing", "class weights"])
def test_bfloat16_hides_no_count_and_no_coupling(name):
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return (SPLIT | RECOMPUTED)[name](model, batch)

    assert remedy(assert_recovers(loss, tolerance=1e-3)) == ("split" if name in SPLIT else "recomputed")


def test_dropout_does_not_stand_in_the_way_of_a_proof():
    def build():
        model = losses.Model()
        model.embed = nn.Sequential(model.embed, nn.Dropout(0.3))
        return model

    assert remedy(assert_recovers(losses.shifted, build=build, tolerance=0.05)) == "split"


def test_offloading_comes_last():
    def loss(model, batch):
        logits = model(batch["ids"])
        for _ in range(30):  # outside any block
            logits = logits.sin()
        return functional.cross_entropy(logits.mT, batch["labels"]).sqrt()

    assert remedy(assert_recovers(loss, 0.4)) == "recomputed and offloaded"


def test_the_last_error_says_what_was_tried_and_its_advice_runs():
    tried = r"(?s)not split, because the loss is no sum.*Recomputing all 4 blocks.*to the host was not enough"
    with pytest.raises(keepstep.OutOfMemoryError, match=tried) as stopped:
        assert_recovers(losses.class_weights, 0.2)
    assert 'KeepStep(auto_microbatch={"allow_inexact_split": True})' in str(stopped.value)
    memory = Memory(0.2 * losses.need(losses.class_weights))
    with pytest.warns(UserWarning, match="Results will differ"):
        _, metrics = losses.train(losses.class_weights, memory=memory, allow_inexact_split=True)
    assert metrics["train_microbatch_size"] == 1 and not metrics["offloading"]


def test_a_weight_that_does_not_fit_the_loss_is_not_used():
    with pytest.warns(UserWarning, match="weight= does not fit the loss, which is a sum"):
        assert_recovers(SPLIT["num_items_in_batch"], weight=keepstep.TokenCount())


def test_a_weight_finds_a_count_that_keepstep_cannot():
    def weight(batch):
        return (batch["labels"] + 1).clamp(min=0).sum()

    assert remedy(assert_recovers(losses.class_weights, weight=weight)) == "split"


@pytest.mark.parametrize(("loss", "expected"), [(losses.masked, "split"), (losses.two_counts, "recomputed")])
def test_a_split_of_the_users_is_checked_too(loss, expected):
    def split(batch, size):
        starts = range(0, len(batch["ids"]), size)
        return [{key: batch[key][i : i + size] for key in ("ids", "other", "mask", "labels")} for i in starts]

    assert remedy(assert_recovers(loss, split=split)) == expected


def test_probes_leave_no_trace_in_random_state_or_outputs():
    def loss(model, batch):
        model.outputs.append((value := losses.layer_drop(model, batch)).detach())
        return value

    def build():
        (model := losses.Model()).outputs = []
        return model

    def after(memory):
        model, _ = losses.train(loss, build, memory=memory)
        return model.outputs, random.random(), torch.rand(())

    torch.testing.assert_close(after(Memory(0.6 * losses.need(loss, build))), after(None))


def count_passes(rows_that_fit, sizes):
    """The passes with gradients, and the attempts that were lost."""
    model, counts = nn.Linear(4, 1), [0, 0]

    def loss(x):
        counts[0] += torch.is_grad_enabled()
        if len(x) > rows_that_fit(step) and torch.is_grad_enabled():
            counts[1] += 1
            raise torch.OutOfMemoryError
        return model(x).square().mean()

    torch.manual_seed(0)
    with Guarded(model) as guarded:
        for step, size in enumerate(sizes):  # noqa: B007
            model.zero_grad()
            guarded.backward(loss, torch.randn(size, 4))
    return counts


def test_one_spike_does_not_slow_the_rest_of_the_run():
    assert count_passes(lambda step: 4 if step == 3 else 16, [16] * 400)[0] < 450


def test_few_attempts_are_lost_under_a_steady_limit():
    assert count_passes(lambda step: 4, [16] * 400)[1] < 8


def test_a_short_batch_does_not_set_the_size_of_the_others():
    assert count_passes(lambda step: 1 if step == 0 else 16, [2, 16, 16])[0] == 1 + 3 * 2


def test_a_replayed_batch_sees_the_loop_variables_that_it_first_saw():
    def gradient(memory):
        model = losses.Model()
        with Guarded(model) as guarded:
            for step in range(3):
                with memory if step == 2 else Memory():
                    loss = lambda rows: losses.labels(model, rows) * (1 + step)  # noqa: B023, E731
                    guarded.backward(loss, losses.batch(step), accumulate=step < 2)
        return model.head.weight.grad

    torch.testing.assert_close(gradient(Memory(0.6 * losses.need(losses.labels))), gradient(Memory()))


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
