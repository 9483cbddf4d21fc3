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


def test_a_step_in_an_open_window_is_refused_under_ddp():
    def case():
        model, optimizer = engines.wrap("ddp", toy.Net())
        with Guarded(model, optimizer) as guarded:
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(0), accumulate=True)
            guarded.step()

    for error in ranks.errors(case):
        assert error.startswith("ConfigurationError") and "DDP has not averaged" in error, error


def test_a_step_closes_the_window_where_every_batch_is_averaged():
    def case():
        model, optimizer = engines.wrap("fsdp2", toy.Net(fault := toy.Fault("backward", 2)))
        with Guarded(model, optimizer) as guarded:
            for fault.now in range(4):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(fault.now), accumulate=True)
                guarded.step()
        assert fault.fired == (ranks.rank() == 1)
        return engines.full_weights(model)

    toy.assert_same(ranks.run(case), toy.reference(4))


@pytest.mark.current
def test_step_steps_deepspeeds_engine_also_if_given_its_optimizer():
    def case():
        model, _ = engines.wrap("zero3", toy.Net(), accumulate=2)
        with Guarded(model, model.optimizer) as guarded:
            for step in range(4):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step))
                guarded.step()
        return engines.full_weights(model)

    toy.assert_same(ranks.run(case), toy.reference(4, accumulate=2))


def test_an_inner_loop_leaves_the_outer_ones_votes_on():
    def case():
        options = {"auto_microbatch": {"vote_each_collective": True}}
        first, _ = engines.wrap("ddp", toy.Net())
        second, _ = engines.wrap("ddp", toy.Net())
        with Guarded(first, **options) as outer:
            with Guarded(second, **options):
                pass
            coordinator = outer._session.ranks.coordinator
            return bool(coordinator.votes_before_collectives), bool(coordinator.runs_all_steps)

    assert ranks.run(case) == [(True, True)] * 2
