"""Each entry of the known list is split with no argument, to the gradient of the whole batch."""

import peft
import pytest
import torch
from torch import nn
from transformers.models.auto import modeling_auto

import keepstep
from keepstep._integrations import stock_models
from keepstep._integrations.packing import Packing
from keepstep.loop import Guarded
from support import architectures, losses

ENTRIES = [
    (kind, name)
    for kind, names in stock_models.KNOWN.items()
    for name in names
    if name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")
]


def stock(model, batch):
    return model(**batch).loss


def gradient_of(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def assert_same_gradient(found, expected):
    assert expected.norm() and (found - expected).norm() < 1e-4 * expected.norm()


def assert_is_split(model, batch, loss=stock):
    loss(model, batch).backward()
    expected = gradient_of(model)
    model.zero_grad()

    def compute(part):
        if torch.is_grad_enabled() and len(next(iter(part.values()))) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory. (too many rows)")
        return loss(model, part)

    with Guarded(model) as guarded:
        # It saves the attempts that lead up to the split.
        remedies = guarded._session._loop.ladder.remedies
        remedies[:] = [each for each in remedies if type(each).__name__ == "Splitting"]
        guarded.backward(compute, batch)
    assert_same_gradient(gradient_of(model), expected)


@pytest.mark.parametrize(("kind", "name"), ENTRIES)
def test_each_architecture(kind, name):
    assert_is_split(architectures.build(kind, name), architectures.batch(kind))


@pytest.mark.parametrize("name", stock_models.PACKED)
def test_each_architecture_that_keeps_packed_sequences_apart(name):
    model = architectures.build("CAUSAL_LM", name)
    batch = architectures.packed_batch()
    stock(model, batch).backward()
    expected = gradient_of(model)
    model.zero_grad()
    count = keepstep.TokenCount(shifted=True)
    for part in Packing.of(batch).split(batch, 2):
        (stock(model, part) * count(part) / count(batch)).backward()
    assert_same_gradient(gradient_of(model), expected)


@pytest.mark.parametrize("name", ["bert", "llama"])
@pytest.mark.parametrize(("outputs", "shape"), [(1, (6,)), (3, (6, 3))])
def test_regression_and_several_labels(name, outputs, shape):
    batch = architectures.batch("SEQUENCE_CLASSIFICATION") | {"labels": torch.rand(shape)}
    assert_is_split(architectures.build("SEQUENCE_CLASSIFICATION", name, num_labels=outputs), batch)


def llama(**options):
    return architectures.build("CAUSAL_LM", "llama", **options)


def test_the_labels_may_be_any_field():
    batch = {"ids": architectures.batch("CAUSAL_LM")["input_ids"]}
    assert_is_split(llama(), batch, lambda model, part: model(part["ids"], labels=part["ids"]).loss)


def test_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    assert_is_split(peft.get_peft_model(llama(), config), architectures.batch("CAUSAL_LM"))


def test_a_hook_that_only_looks():
    model = llama()
    seen = []
    model.model.norm.register_forward_hook(lambda _, __, output: seen.append(len(output)))
    assert_is_split(model, architectures.batch("CAUSAL_LM"))
    assert 3 in seen


def with_another_term(model, batch):
    output = model(**batch)
    return output.loss + 0 * output.logits.mean().square()


def with_a_term_in_place(model, batch):
    output = model(**batch)
    output.loss += 0 * output.logits.mean().square()
    return output.loss


def with_a_drawn_mask(model, batch):
    batch["labels"].masked_fill_(torch.rand(batch["labels"].shape) < 0.3, -100)
    return stock(model, batch)


def with_a_gradient_hook(model, batch):
    output = model(**batch)
    if output.logits.requires_grad:
        output.logits.register_hook(lambda gradient: gradient / gradient.norm())
    return output.loss


def with_a_backward_of_its_own(model, batch):
    if torch.is_grad_enabled():
        model(batch["input_ids"]).logits.mean().square().backward()
    return stock(model, batch)


def centring(model):
    model.model.norm.register_forward_hook(lambda _, __, output: output - output.mean(0))
    return model


def with_batch_norm(model):
    model.model.norm = nn.BatchNorm1d(10, track_running_stats=False)
    return model


def with_a_loss_function(model):
    model.loss_function = lambda logits, **_: logits.mean().square()
    return model


def mixtral():
    return architectures.build("CAUSAL_LM", "mixtral", output_router_logits=True)


@pytest.mark.parametrize(
    ("build", "loss", "reason"),
    [
        (llama, with_another_term, "does not return a stock loss"),
        (llama, with_a_term_in_place, "does not return a stock loss"),
        (
            llama,
            lambda model, batch: stock(model, batch) / len(batch["labels"]),
            "does not return a stock loss",
        ),
        (llama, with_a_drawn_mask, "given 'labels', which is no unchanged field"),
        (llama, with_a_gradient_hook, "a hook of yours changes"),
        (llama, with_a_backward_of_its_own, "a backward of its own"),
        (lambda: centring(llama()), stock, "a hook of yours changes"),
        (lambda: with_batch_norm(llama()), stock, "its BatchNorm1d may make a row depend"),
        (lambda: with_a_loss_function(llama()), stock, "a loss_function of yours"),
        (mixtral, stock, "output_router_logits adds a term"),
        (lambda: architectures.build("CAUSAL_LM", "bart"), stock, "BartForCausalLM is not on the list"),
    ],
)
def test_what_is_not_known_is_not_split(build, loss, reason):
    with pytest.raises(
        keepstep.OutOfMemoryError, match=f"(?s)not split, because [^.]*{reason}.*A split may be enough"
    ):
        assert_is_split(build(), architectures.batch("CAUSAL_LM"), loss)


def test_a_loss_that_stops_being_the_stock_one_is_no_longer_split():
    def loss(model, batch):
        output = model(batch["ids"], labels=batch["labels"])
        return output.loss + output.logits.mean().square() if batch["step"] == 2 else output.loss

    job = {"build": llama, "data": lambda step: losses.batch(step) | {"step": step}}
    losses.assert_is_split(loss, 4, steps=2, **job)
    with pytest.raises(keepstep.OutOfMemoryError, match=r"(?s)at step 3 .*does not return a stock loss"):
        losses.assert_is_split(loss, 4, steps=3, **job)
