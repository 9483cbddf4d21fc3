import pytest
import torch

import keepstep
from keepstep.loop import Guarded
from support import engines, ranks, toy


def train(model, optimizer, loss, guarded=None):
    for step in range(4):
        if guarded:
            guarded.backward(loss, toy.batch(step))
        else:
            loss(toy.batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return engines.full_weights(model)


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3"))
def test_a_bound_loss_trains_to_the_reference(engine):
    def case():
        net = toy.Net().eval()
        net.loss = toy.HoldingLoss(net)
        model, optimizer = engines.wrap(engine, keepstep.break_cycles(net))
        loss = keepstep.bind_model(net.loss, model)
        with Guarded(model, optimizer) as guarded:
            weights = train(model, optimizer, loss, guarded)
        assert all(module.training for module in net.modules())
        return weights

    toy.assert_same(ranks.run(case), toy.reference(4))


def bypass(guard):
    net = toy.Net()
    loss = toy.HoldingLoss(net)
    model, optimizer = engines.wrap("ddp", net)
    if not guard:
        return train(model, optimizer, loss)
    with Guarded(model, optimizer) as guarded:
        return train(model, optimizer, loss, guarded)


def test_control_a_bypassed_wrapper_lets_ranks_drift_silently():
    first, second = ranks.run(lambda: bypass(guard=False))
    assert not torch.allclose(first["head.weight"], second["head.weight"], atol=1e-3)


def test_a_bypassed_wrapper_is_an_error_that_names_the_loss():
    for error in ranks.errors(lambda: bypass(guard=True)):
        assert error.startswith("BypassedWrapperError") and "HoldingLoss.forward" in error
        assert "bind_model" in error


def test_direct_calls_that_need_no_averaging_are_allowed():
    def case():
        net = toy.Net()
        model, optimizer = engines.wrap("ddp", net)
        with Guarded(model, optimizer) as guarded:
            x = toy.batch(0).requires_grad_()
            torch.autograd.grad(net(x).sum(), x)
            with model.no_sync():
                net(x).sum().backward()
            optimizer.zero_grad()
            return train(model, optimizer, toy.HoldingLoss(model), guarded)

    toy.assert_same(ranks.run(case), toy.reference(4))


def test_a_call_of_an_inner_layer_is_a_bypass_too():
    def case():
        net = toy.Net()
        model, optimizer = engines.wrap("ddp", net)
        with Guarded(model, optimizer) as guarded:
            guarded.backward(lambda x: net.blocks[0](x).sum(), toy.batch(0))

    assert all("BypassedWrapperError" in error for error in ranks.errors(case))
