"""Whatever the loss, a recovery ends on the weights of a run that had enough memory."""

import contextlib
import random

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import keepstep
from keepstep.loop import Guarded
from support import losses
from support.faults import Memory
from support.losses import EVERY_LOSS, assert_recovers, remedy


@pytest.mark.parametrize("name", EVERY_LOSS)
def test_with_no_declaration_each_kind_of_loss_is_recomputed_bit_for_bit(name):
    assert remedy(assert_recovers(EVERY_LOSS[name], tolerance=0)) == "recomputed"


def focal_over_positives(model, batch):
    is_positive = (batch["other"] == 1) & (batch["weights"][:, None] > 0.5)
    return losses.each_token(model, batch).square().sum() / is_positive.sum().clamp(min=1)


def drawn_mask(model, batch):
    return losses.each_token(model, batch)[torch.rand(batch["ids"].shape) < 0.3].mean()


def annealed_mining(model, batch):
    each = losses.each_token(model, batch).flatten()
    return each.topk(len(each) // (1 if batch["step"] < 2 else 4)).values.mean()


def mixup_now_and_then(model, batch):
    logits = model(batch["ids"])
    if batch["step"] % 2:
        logits = 0.7 * logits + 0.3 * logits[torch.randperm(len(logits))]
    return functional.cross_entropy(logits.mT, batch["other"])


def r_drop(model, batch):
    first, second = (functional.dropout(model(batch["ids"])).log_softmax(-1) for _ in range(2))
    return functional.kl_div(first, second, log_target=True, reduction="batchmean") / 10


def limited_gradient(model, batch):
    logits = model(batch["ids"])
    if logits.requires_grad:
        logits.register_hook(lambda gradient: gradient * (0.02 / gradient.norm()).clamp(max=1))
    return functional.cross_entropy(logits.mT, batch["other"])


def counting(model, batch):
    model.calls = getattr(model, "calls", 0) + 1
    return losses.samples(model, batch) * (model.calls % 3)


TERMS = [*EVERY_LOSS.values(), focal_over_positives, drawn_mask, annealed_mining, mixup_now_and_then]
TERMS += [r_drop, limited_gradient, counting]


@settings(max_examples=60, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    terms=st.lists(
        st.tuples(st.sampled_from(TERMS), st.sampled_from([1e-4, 0.1, 1.0]), st.integers(0, 2)),
        min_size=1,
        max_size=3,
    ),
    pairs=st.lists(st.integers(1, 4), min_size=4, max_size=4),
    fraction=st.floats(0.25, 0.95),
    has_room_for_rows=st.sampled_from([8, 8, 8, 2]),
    window=st.integers(1, 2),
    from_step=st.integers(0, 2),
    seed=st.integers(0, 99),
)
def test_no_random_loss_ends_on_other_weights(
    terms, pairs, fraction, has_room_for_rows, window, from_step, seed
):
    """Each term has a factor, and a step from which it counts. Where only a split would do, the job stops."""

    def loss(model, batch):
        return sum(factor * (batch["step"] >= start) * term(model, batch) for term, factor, start in terms)

    def data(step):
        return losses.batch(step, seed, 2 * pairs[step]) | {"step": step}

    memory = Memory(fraction * max(losses.need(loss, data=lambda _, n=n: data(n)) for n in range(4)))
    job = {"data": data, "steps": 4, "window": window}
    try:
        found, _ = losses.train(
            losses.limited(loss, has_room_for_rows),
            memory=lambda step: memory if step >= from_step else Memory(),
            **job,
        )
    except keepstep.OutOfMemoryError as error:
        assert "no exact remedy is left" in str(error)
        assert 2 * max(pairs) > has_room_for_rows or fraction < 0.7
    else:
        expected, _ = losses.train(loss, **job)
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0, equal_nan=True)


def test_a_loss_that_is_slipped_into_backward():
    class WithAuxiliaryLoss(torch.autograd.Function):
        forward = staticmethod(lambda _, x, loss: x.clone())
        backward = staticmethod(lambda _, gradient: (gradient, torch.ones(())))

    def loss(model, batch):
        logits = model(batch["ids"])
        return WithAuxiliaryLoss.apply(logits, logits.mean((0, 1)).square().sum()).square().mean()

    assert remedy(assert_recovers(loss)) == "recomputed"


def test_one_failure_costs_one_retry_and_changes_nothing_else():
    def loss(model, batch):
        if failures and torch.is_grad_enabled():
            raise failures.pop()
        return losses.labels(model, batch)

    failures = [torch.OutOfMemoryError("CUDA out of memory.")]
    model, metrics = losses.train(loss, memory=contextlib.nullcontext(), weight="tokens")
    assert metrics == {"retries": 1}
    torch.testing.assert_close(model.state_dict(), losses.train(loss)[0].state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("options", [{}, {"weight": "samples"}])
def test_probes_leave_no_trace_in_random_state_or_outputs(options):
    def loss(model, batch):
        model.outputs.append((value := losses.layer_drop(model, batch)).detach())
        return value

    def build():
        (model := losses.Model()).outputs = []
        return model

    def after(loss, memory):
        model, _ = losses.train(loss, build, memory=memory, **options)
        return model.outputs, random.random(), torch.rand(())

    tight = losses.limited(loss, 2) if options else loss
    torch.testing.assert_close(after(tight, Memory(0.6 * losses.need(loss, build))), after(loss, None))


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
