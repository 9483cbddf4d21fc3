"""Healthy loops of unusual kinds end as without keepstep, and failures in them are told rightly."""

import contextlib

import pytest
import torch
from torch import nn

import keepstep
from keepstep.loop import Guarded
from support import engines, ranks, toy


class Centering(nn.Module):
    """Its buffer steers the loss, so each of DDP's broadcasts shows in the weights."""

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(toy.WIDTH))

    def forward(self, x):
        self.center.lerp_(x.detach().mean(0), 0.5)
        return x - self.center


def calling(model, x, gradients):
    total = 0
    for has_gradient in gradients:
        with torch.set_grad_enabled(has_gradient):
            error = toy.error(model(x), x)
        total = total + error
    return total.square()


def after_calls(gradients, is_guarded, **options):
    net = toy.Net()
    net.head = nn.Sequential(Centering(), net.head)
    model, optimizer = engines.wrap("ddp", net, **options)
    with Guarded(model, optimizer) if is_guarded else contextlib.nullcontext() as guarded:
        for step in range(4):
            if guarded:
                guarded.backward(lambda x: calling(model, x, gradients), toy.batch(step))
            else:
                calling(model, toy.batch(step), gradients).backward()
            optimizer.step()
            optimizer.zero_grad()
    return net.state_dict()


@pytest.mark.parametrize("gradients", [(True, False), (False, True), (True, True), (True, False, True)])
@pytest.mark.parametrize("find_unused_parameters", [False, True])
def test_a_step_may_call_ddp_several_times(gradients, find_unused_parameters):
    def case():
        options = {"find_unused_parameters": find_unused_parameters}
        return [after_calls(gradients, is_guarded, **options) for is_guarded in (False, True)]

    for bare, guarded in ranks.run(case):
        torch.testing.assert_close(guarded, bare, atol=0, rtol=0)


@pytest.mark.parametrize("gradients", [(True, False), (True, False, True)])
def test_and_ends_on_the_weights_of_one_process(gradients):
    def case():
        model, optimizer = engines.wrap("ddp", toy.Net())
        with Guarded(model, optimizer) as guarded:
            for step in range(3):
                guarded.backward(lambda x: calling(model, x, gradients) / 10, toy.batch(step))
                guarded.step()
        return engines.full_weights(model)

    toy.assert_same(
        ranks.run(case), toy.reference(3, loss=lambda model, x: calling(model, x, gradients) / 10)
    )


def test_only_some_ranks_may_call_ddp_again():
    first, second = ranks.run(lambda: after_calls((True, False)[: 1 + ranks.rank()], is_guarded=True))
    assert not first.pop("head.0.center").equal(second.pop("head.0.center"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def with_accelerate(fault, tells_of_window=True):
    """accelerate's optimizer does nothing in the middle of a window, so its loops always call `step`."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    net = toy.Net(fault)
    model, optimizer = accelerator.prepare(net, toy.sgd(net.parameters()))
    with Guarded(model, optimizer) as guarded:
        for step in range(4):
            fault.now = step
            with accelerator.accumulate(model):
                accumulate = tells_of_window and not accelerator.sync_gradients
                guarded.backward(lambda x: toy.error(model(x), x) / 2, toy.batch(step), accumulate=accumulate)
                guarded.step()
    return engines.full_weights(model)


@pytest.mark.current
@pytest.mark.parametrize("world", [1, 2])
def test_a_recovery_under_accelerate_replays_the_whole_window(world):
    fault = toy.Fault("backward", 3, ranks=(world - 1,))
    toy.assert_same(ranks.run(lambda: with_accelerate(fault), world), toy.reference(4, world, accumulate=2))


@pytest.mark.current
def test_and_is_refused_if_keepstep_was_not_told_of_the_window():
    (error,) = ranks.errors(lambda: with_accelerate(toy.Fault("backward", 3, ranks=(0,)), False), 1)
    assert error.startswith("OutOfMemoryError: Cannot redo the step") and "accumulate=True" in error, error


def test_with_no_remedy_all_ranks_tell_of_the_failure_itself():
    def case():
        model, optimizer = engines.wrap("ddp", toy.Net(fault := toy.Fault("forward", 1)))
        with Guarded(model, optimizer, auto_microbatch=False) as guarded:
            for fault.now in range(2):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(0), accumulate=not fault.now)

    for error in ranks.errors(case):
        assert "OutOfMemoryError" in error and "CUDA out of memory" in error and "outside" not in error, error


def with_nudges(dtype, nudge):
    """Rank 1 does something to its weight before each update."""
    torch.manual_seed(0)
    model, optimizer = engines.wrap("ddp", nn.Linear(256, 256).to(dtype))
    torch.manual_seed(ranks.rank())
    with Guarded(model, optimizer, hang_report={"check_drift_every": 4}) as guarded:
        for step in range(20):
            guarded.backward(lambda x: model(x).square().mean(), torch.randn(8, 256, dtype=dtype))
            if ranks.rank() == 1:
                nudge(model.module.weight, step)
            guarded.step()
    return model.module.weight.detach()


def flip_a_last_bit(weight, step):
    if step % 8 == 0:
        weight.data.view(torch.int16)[step, 0] ^= 1


@pytest.mark.parametrize(
    ("dtype", "nudge"),
    [(torch.float32, lambda weight, _: weight.grad.mul_(1 + 2**-22)), (torch.bfloat16, flip_a_last_bit)],
)
def test_ranks_whose_kernels_round_differently_have_not_drifted(dtype, nudge):
    first, second = ranks.run(lambda: with_nudges(dtype, nudge))
    assert not first.equal(second)


@pytest.mark.parametrize(
    ("dtype", "nudge"),
    [
        (torch.float32, lambda weight, _: weight.data[3, 5].add_(1e-4)),
        (torch.float32, lambda weight, _: weight.grad.mul_(1.01)),
        (torch.bfloat16, lambda weight, _: weight.grad.zero_()),
    ],
)
def test_more_than_rounding_is_drift(dtype, nudge):
    def case():
        with pytest.raises(keepstep.DriftError, match=r"Ranks 0 and 1 have different values of .*weight"):
            with_nudges(dtype, nudge)

    ranks.run(case)
