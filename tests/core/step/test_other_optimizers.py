"""Weights outside the model, with an optimizer of their own, get each batch's gradient once."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import keepstep
from keepstep.loop import Guarded
from support import engines, ranks, toy

STEPS = 6


def new_head():
    torch.manual_seed(1)
    head = nn.Linear(toy.WIDTH, toy.WIDTH)
    return head, toy.sgd(head.parameters())


def train(engine, fault, window=1, head_window=None, set_to_none=True, is_late=False):
    model = toy.Net(fault)
    optimizer = toy.sgd(model.parameters())
    if engine:
        model, optimizer = engines.wrap(engine, model)
    with Guarded(model, optimizer) as guarded:
        if is_late:
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(0))
            guarded.step()
        head, other = new_head()
        for fault.now in range(STEPS):
            accumulate = (fault.now + 1) % window > 0
            guarded.backward(
                lambda x: toy.error(head(model(x)), x), toy.batch(fault.now), accumulate=accumulate
            )
            if not accumulate:
                guarded.step()
            if (fault.now + 1) % (head_window or window) == 0:
                other.step()
                other.zero_grad(set_to_none)
    assert fault.fired == (ranks.rank() in fault.ranks)
    return engines.full_weights(model), head.weight.detach()


def reference(window, world):
    """Each rank has a head of its own."""
    model = toy.Net()
    heads, optimizers = zip(*(new_head() for _ in range(world)), strict=True)
    optimizers += (toy.sgd(model.parameters()),)
    for step in range(STEPS):
        for rank, head in enumerate(heads):
            x = toy.batch(step, rank)
            toy.error(head(model(x)), x).backward()
        if (step + 1) % window == 0:
            for parameter in model.parameters():
                parameter.grad /= world
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return [(dict(model.named_parameters()), head.weight) for head in heads]


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize(("step", "window"), [(0, 1), (3, 1), (2, 3), (4, 3)])
def test_in_one_process(place, step, window):
    found = train(None, toy.Fault(place, step, ranks=(0,)), window)
    torch.testing.assert_close([found], reference(window, 1))


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_on_two_ranks(engine):
    found = ranks.run(lambda: train(engine, toy.Fault("backward", 4), 3))
    torch.testing.assert_close(found, reference(3, 2))


def test_gradients_that_were_used_inside_the_window_are_not_made_again():
    with pytest.raises(keepstep.OutOfMemoryError, match=r"another optimizer \(SGD\), which have been used"):
        train(None, toy.Fault("backward", 4, ranks=(0,)), window=3, head_window=1)


@pytest.mark.parametrize("job", [{"head_window": 3}, {"set_to_none": False}])
def test_no_step_is_taken_on_gradients_that_have_an_attempt_too_many(job):
    with pytest.raises(keepstep.OutOfMemoryError, match="SGD cannot step: an attempt that was abandoned"):
        train(None, toy.Fault("backward", 4, ranks=(0,)), **job)


def test_an_optimizer_that_is_made_after_the_first_batch():
    found = train(None, toy.Fault("backward", 4, ranks=(0,)), is_late=True)
    torch.testing.assert_close(found, train(None, toy.Fault(ranks=()), is_late=True))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_discriminator_that_clears_what_the_generators_loss_has_added(set_to_none):
    def adversarial(fault, is_guarded):
        model = toy.Net(fault)
        optimizer = toy.sgd(model.parameters())
        critic, other = new_head()
        with Guarded(model, optimizer) if is_guarded else nullcontext() as guarded:
            for fault.now in range(STEPS):
                batch = toy.batch(fault.now)
                other.zero_grad(set_to_none)
                toy.error(critic(batch), batch).backward()
                other.step()
                if guarded:
                    guarded.backward(lambda x: toy.error(critic(model(x)), x), batch)
                    guarded.step()
                else:
                    toy.error(critic(model(batch)), batch).backward()
                    optimizer.step()
                    optimizer.zero_grad()
        assert not (other._optimizer_step_pre_hooks or critic.weight._backward_hooks)
        return model.state_dict(), critic.state_dict()

    fault = toy.Fault("backward", 3, ranks=(0,))
    torch.testing.assert_close(adversarial(fault, True), adversarial(toy.Fault(), False))
    assert fault.fired


def test_a_model_that_the_step_does_not_train_keeps_its_gradients():
    head, optimizer = new_head()
    optimizer.__class__ = type("Unhashable", (torch.optim.SGD,), {"__hash__": None})
    head(toy.batch(0)).sum().backward()
    before = head.weight.grad.clone()
    train(None, toy.Fault("backward", 4, ranks=(0,)), 3)
    assert optimizer.param_groups[0]["params"][0].grad.equal(before)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize("cleared", ["optimizer", "model", "other"])
def test_a_step_that_calls_zero_grad_keeps_the_gradient_of_the_whole_batch(engine, cleared):
    def case():
        fault = toy.Fault("backward", 2)
        model, optimizer = engines.wrap(engine, toy.Net(fault))
        head, other = new_head()

        def loss(x):
            {"optimizer": optimizer, "model": model, "other": other}[cleared].zero_grad()
            return toy.error(head(model(x)), x)

        with Guarded(model, optimizer) as guarded:
            for fault.now in range(STEPS):
                guarded.backward(loss, toy.batch(fault.now))
                guarded.step()
                other.step()
                other.zero_grad()
        assert fault.fired == (ranks.rank() == 1)
        return engines.full_weights(model), head.weight.detach()

    torch.testing.assert_close(ranks.run(case), reference(1, 2))


def by_hand(engine, fault, window=1, period=1, clear=torch.Tensor.zero_, is_updated=True):
    """A scale with no optimizer, which is updated every `period` batches."""
    model = toy.Net(fault)
    optimizer = toy.sgd(model.parameters())
    if engine:
        model, optimizer = engines.wrap(engine, model)
    scale = torch.ones(toy.WIDTH, requires_grad=True)
    with Guarded(model, optimizer) as guarded:
        for fault.now in range(STEPS):
            accumulate = (fault.now + 1) % window > 0
            batch = toy.batch(fault.now)
            guarded.backward(lambda x: toy.error(model(x) * scale, x), batch, accumulate=accumulate)
            if not accumulate:
                guarded.step()
            if is_updated and (fault.now + 1) % period == 0:
                scale.data -= 0.1 * scale.grad
                if clear:
                    clear(scale.grad)
                else:
                    scale.grad = None
    return engines.full_weights(model), scale.detach()


@pytest.mark.parametrize("clear", [torch.Tensor.zero_, lambda gradient: gradient.data.zero_(), None])
@pytest.mark.parametrize(("step", "window"), [(0, 1), (3, 1), (2, 3), (4, 3)])
def test_a_weight_that_is_updated_by_hand(step, window, clear):
    fault = toy.Fault("backward", step, ranks=(0,))
    found, expected = (by_hand(None, each, window, window, clear) for each in (fault, toy.Fault()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert fault.fired


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp1", "fsdp2", "zero3"))
@pytest.mark.in_ci(engine=["fsdp1", "zero3"])
def test_a_weight_that_is_updated_by_hand_on_two_ranks(engine):
    def case():
        return [by_hand(engine, fault) for fault in (toy.Fault("backward", 1), toy.Fault())]

    for found, expected in ranks.run(case):
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("step", [1, 5])
def test_an_update_by_hand_from_a_gradient_with_an_attempt_too_many_stops(step):
    with pytest.raises(keepstep.OutOfMemoryError, match=r"shape \(8,\) has been updated by hand"):
        by_hand(None, toy.Fault("backward", step, ranks=(0,)), period=3)


def test_an_update_by_hand_inside_the_window_is_not_made_again():
    with pytest.raises(keepstep.OutOfMemoryError, match="a weight with no optimizer, which have been used"):
        by_hand(None, toy.Fault("backward", 4, ranks=(0,)), window=3)


def test_it_goes_on_if_that_gradient_is_never_used():
    faults = toy.Fault("backward", 3, ranks=(0,)), toy.Fault()
    found, expected = (by_hand(None, fault, is_updated=False) for fault in faults)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_gradient_of_an_input():
    def gradients(fault):
        model = toy.Net(fault)
        inputs = [toy.batch(step).requires_grad_() for step in range(STEPS)]
        with Guarded(model, toy.sgd(model.parameters())) as guarded:
            for fault.now, batch in enumerate(inputs):
                batch.register_post_accumulate_grad_hook(lambda _: fault.visit("end"))
                guarded.backward(lambda x: toy.error(model(x), x), batch)
                guarded.step()
        return [each.grad for each in inputs]

    torch.testing.assert_close(gradients(toy.Fault("end", 2, ranks=(0,))), gradients(toy.Fault()))


def test_a_teacher_that_follows_the_model_and_never_uses_its_gradient():
    def run(fault):
        model = toy.Net(fault)
        teacher = toy.Net()
        with Guarded(model, toy.sgd(model.parameters())) as guarded:
            for fault.now in range(STEPS):
                guarded.backward(lambda x: toy.error(model(x), teacher(x)), toy.batch(fault.now))
                guarded.step()
                for own, other in zip(teacher.parameters(), model.parameters(), strict=True):
                    own.data.lerp_(other.data, 0.1)
        return model.state_dict()

    torch.testing.assert_close(run(toy.Fault("backward", 3, ranks=(0,))), run(toy.Fault()), rtol=0, atol=0)
