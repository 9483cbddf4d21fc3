"""A loss is split if it is declared. One small check refuses a declaration that is plainly false."""

import contextlib
import re
from functools import partial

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
from support.losses import COUPLED, DECLARED, assert_is_split


@pytest.mark.parametrize("name", DECLARED)
@pytest.mark.parametrize("rows", [2, 3])
def test_each_declared_loss(name, rows):
    loss, options = DECLARED[name]
    assert_is_split(loss, rows + (name == "stacked pairs"), **options)


@settings(max_examples=20, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    name=st.sampled_from([name for name in DECLARED if name != "stacked pairs"]),
    rows=st.lists(st.integers(1, 9), min_size=4, max_size=4),
    room=st.integers(1, 3),
    window=st.integers(1, 2),
    seed=st.integers(0, 99),
)
def test_on_batches_of_any_shape(name, rows, room, window, seed):
    rows[0] = max(*rows, 4)
    loss, options = DECLARED[name]
    data = lambda step: losses.batch(step, seed, rows[step])  # noqa: E731
    assert_is_split(loss, room, data=data, steps=4, window=window, **options)


@pytest.mark.parametrize(
    ("loss", "asserted"), [(losses.samples, "every sample"), (losses.labels, "the labels")]
)
def test_the_error_prints_declarations_that_run_and_says_what_each_asserts(loss, asserted):
    with pytest.raises(
        keepstep.OutOfMemoryError, match=r"(?s)neither declared nor.*another sample"
    ) as stopped:
        assert_is_split(loss)
    lines = re.findall(r"Guarded\(.*", str(stopped.value))
    assert len(lines) == 3 and '"tokens"' in lines[0]  # The batch has labels that are ignored.
    (line,) = (each for each in lines if asserted in each)
    model = losses.Model()
    with eval(line, {"Guarded": Guarded, "model": model, "optimizer": None}) as guarded:
        found = guarded.backward(partial(losses.limited(loss, 2), model), losses.batch(0))
    torch.testing.assert_close(found, loss(model, losses.batch(0)))


def test_no_declaration_is_advised_for_one_sample():
    with pytest.raises(keepstep.OutOfMemoryError, match="even at one sample") as stopped:
        assert_is_split(losses.samples, 0, data=partial(losses.batch, rows=1))
    assert "weight" not in str(stopped.value).partition("What was tried")[2]


@pytest.mark.parametrize(
    ("loss", "weight"),
    [
        (losses.labels, "samples"),
        (losses.summed, "tokens"),
        (losses.samples, "sum"),
        (losses.shifted, keepstep.TokenCount()),
        *((COUPLED[name], "samples") for name in ("in-batch negatives", "the worst row", "two counts")),
    ],
)
def test_a_false_declaration_is_refused(loss, weight):
    with pytest.raises(
        keepstep.OutOfMemoryError, match=r"do not add up to a (mean|sum).*as weight= declares"
    ):
        assert_is_split(loss, weight=weight)


def test_a_split_alone_declares_a_mean_over_samples():
    def split(batch, size):
        starts = range(0, len(batch["ids"]), size)
        return [{key: batch[key][i : i + size] for key in ("ids", "other", "mask")} for i in starts]

    assert_is_split(losses.samples, split=split)
    assert_is_split(losses.masked, split=split, weight=lambda batch: batch["mask"].sum())
    with pytest.raises(keepstep.OutOfMemoryError, match="as split= declares"):
        assert_is_split(losses.masked, split=split)


def test_tokens_are_those_of_the_cross_entropy_whatever_their_name_and_mark():
    def data(step):
        batch = losses.batch(step)
        return {"x": batch["ids"], "y": batch["labels"].clamp(min=0)}

    def loss(model, batch):
        return nn.CrossEntropyLoss(ignore_index=0)(
            model(batch["x"])[:, :-1].flatten(0, 1), batch["y"][:, 1:].flatten()
        )

    assert_is_split(loss, data=data, weight="tokens")


def test_a_shift_that_the_first_batches_do_not_show_in_their_counts():
    def data(step):
        batch = losses.batch(step)
        batch["labels"][:, 0] = -100 if step < 2 else 1
        return batch

    assert_is_split(losses.shifted, data=data, steps=4, weight="tokens")


def test_tokens_need_labels():
    data = lambda step: {name: losses.batch(step)[name] for name in ("ids", "other", "mask")}  # noqa: E731
    with pytest.raises(keepstep.OutOfMemoryError, match=r"finds no labels.*TokenCount"):
        assert_is_split(losses.masked, data=data, weight="tokens")


def test_a_first_step_on_which_all_losses_are_alike():
    def preference(model, batch):
        with torch.no_grad():
            reference = losses.each_token(start, batch).mean(1)
        chosen, rejected = (losses.each_token(model, batch).mean(1) - reference).chunk(2)
        return -functional.logsigmoid(5 * (rejected - chosen)).mean()

    start = losses.Model()
    assert_is_split(preference, 4, split=losses.in_pairs)


@pytest.mark.parametrize("weight", ["samples", "sum"])
def test_advantages_that_are_zero_or_cancel_out(weight):
    def policy(model, batch):
        each = losses.each_token(model, batch).mean(1)
        terms = (each - each.detach()).exp() * batch["advantages"] / 8
        return terms.sum() if weight == "sum" else terms.mean()

    def data(step):
        return losses.batch(step) | {"advantages": torch.tensor([0.3, -0.3, -0.7, 0.7] * 2) * (1 - step % 2)}

    assert_is_split(policy, 4, data=data, weight=weight)


def test_a_row_that_is_nan_is_no_fault_of_the_loss():
    model = losses.Model()
    batch = losses.batch(0)
    batch["weights"][5] = torch.nan
    loss = losses.limited(
        lambda model, part: (losses.each_token(model, part).mean(1) * part["weights"]).mean(), 2
    )
    with Guarded(model, auto_microbatch={"weight": "samples"}, health_check=False) as guarded:
        assert guarded.backward(partial(loss, model), batch).isnan()
        assert losses.metrics_of(guarded)["train_microbatch_size"] == 2


@pytest.mark.parametrize("name", ["shifted labels", "a mask", "a sum"])
def test_bfloat16_is_not_refused_for_its_rounding(name):
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return DECLARED[name][0](model, batch)

    assert_is_split(loss, tolerance=2e-3, **DECLARED[name][1])


def test_a_weight_that_is_cast_on_first_use_has_not_moved():
    def cast(layer, _):
        layer.up.bias.data = layer.up.bias.data.double()

    def build():
        model = losses.Model()
        for layer in model.layers:
            layer.up.bias.requires_grad_(False)
            layer.up.forward = lambda x, up=layer.up: x @ up.weight.T + up.bias.float()
            layer.register_forward_pre_hook(cast)
        return model

    def failing_midway(model, batch):
        with model.layers[1].register_forward_pre_hook(
            lambda *_: losses.limited(lambda *_: 0, 2)(model, batch) or None
        ):
            return losses.labels(model, batch)

    model, metrics = losses.train(failing_midway, build, memory=contextlib.nullcontext(), weight="tokens")
    assert metrics["train_microbatch_size"] == 2
    torch.testing.assert_close(model.state_dict(), losses.train(losses.labels, build)[0].state_dict())


def test_dropout_does_not_stand_in_the_way():
    def build():
        model = losses.Model()
        model.embed = nn.Sequential(model.embed, nn.Dropout(0.3))
        return model

    assert_is_split(losses.shifted, build=build, tolerance=0.05, weight="tokens")


def test_a_hook_that_clamps_a_weights_gradient_is_not_split():
    def build():
        model = losses.Model()
        model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return model

    with pytest.raises(keepstep.OutOfMemoryError, match="a hook changes the gradients"):
        assert_is_split(losses.labels, build=build, weight="tokens")


@pytest.mark.parametrize("room", [1, 3, 20])
def test_a_size_is_found_within_three_failures(room):
    def build():
        torch.manual_seed(0)
        return nn.Embedding(losses.VOCABULARY, losses.VOCABULARY)

    metrics = assert_is_split(
        losses.samples, room, build=build, data=partial(losses.batch, rows=64), weight="samples"
    )
    assert metrics["retries"] <= 1 + 3  # after the plain retry


def test_an_inexact_split_is_the_last_resort_of_those_who_allow_it():
    memory = Memory(0.2 * losses.need(losses.class_weights))
    with pytest.warns(UserWarning, match="Results will differ"):
        _, metrics = losses.train(losses.class_weights, memory=memory, allow_inexact_split=True)
    assert metrics["train_microbatch_size"] <= 2 and not metrics["offloading"]
