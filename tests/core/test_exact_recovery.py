"""Whatever the loss, a recovery ends on the weights of a run that had enough memory."""

import random

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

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


def test_batches_of_one_window_that_suggest_different_counts():
    def data(step):
        """Each row ends in a token that looks like padding, and that the next batch has here and there."""
        batch, last = losses.batch(step), 1 + step % 2
        ids = batch["ids"].masked_fill(batch["ids"] == last, 3)
        ids[:, -1] = last
        return {"ids": ids, "other": batch["other"]}

    assert remedy(assert_recovers(losses.samples, from_step=3, data=data, steps=6, window=2)) == "split"


def test_a_count_that_no_field_shows_is_caught_by_its_divisor():
    def loss(model, batch):
        each, is_counted = losses.each_token(model, batch), batch["ids"] < 9
        return each[is_counted].mean()

    def data(step):
        return losses.batch(step) | ({} if step > 3 else {"ids": losses.batch(step)["ids"] % 9})

    assert remedy(assert_recovers(loss, data=data, steps=6)) == "recomputed"


def test_a_first_step_on_which_all_losses_are_alike_is_split():
    def preference(model, batch):
        with torch.no_grad():
            reference = losses.each_token(start, batch).mean(1)
        chosen, rejected = (losses.each_token(model, batch).mean(1) - reference).chunk(2)
        return -functional.logsigmoid(5 * (rejected - chosen)).mean()

    start = losses.Model()
    assert remedy(assert_recovers(preference, steps=1)) == "split"
    assert remedy(assert_recovers(preference, steps=14)) == "split"


@pytest.mark.parametrize("reduction", [torch.mean, torch.sum])
@pytest.mark.parametrize("is_centred", [False, True])
def test_advantages_that_are_zero_or_cancel_out(reduction, is_centred):
    def policy(model, batch):
        each, advantages = losses.each_token(model, batch).mean(1), batch["advantages"]
        return reduction((each - each.detach()).exp() * (advantages - is_centred * advantages.mean())) / 8

    def data(step):
        advantages = torch.tensor([1.0, -1.0, -1.0, 1.0] * 2) * (step % 2)
        return losses.batch(step, rows=8) | {"advantages": advantages}

    assert remedy(assert_recovers(policy, data=data, steps=4)) == ("recomputed" if is_centred else "split")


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


def test_a_loop_over_the_samples_is_split():
    def loss(model, batch):
        return sum(row.mean().sqrt() for row in losses.each_token(model, batch)) / len(batch["ids"])

    assert remedy(assert_recovers(loss)) == "split"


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
