"""Two optimizers in one Guarded, against the same loop without keepstep."""

import contextlib

import pytest
import torch
from torch import nn

import keepstep
from keepstep._step.state.optimizer import earlier_gradients
from keepstep.loop import Guarded
from support import devices, engines, prepared, ranks, toy

pytestmark = pytest.mark.current

ENGINES = [None, "ddp", "fsdp1", "fsdp2"]


class GAN(nn.Module):
    def __init__(self, fault):
        super().__init__()
        torch.manual_seed(0)
        self.generator = toy.Block(0, fault)
        self.critic = toy.Block(1, fault)

    def forward(self, real, trains):
        fake = self.generator(torch.randn(real.shape).to(real.device))
        if trains == "critic":
            return (self.critic(torch.cat([fake.detach(), real])) - 1).square().mean()
        return self.critic(fake).square().mean()


class Unguarded:
    def __init__(self, model, optimizers):
        self.model = model
        self.optimizers = optimizers

    def backward(self, compute_loss, batch, accumulate=False, optimizer=None):
        skips_sync = accumulate and isinstance(self.model, nn.parallel.DistributedDataParallel)
        with self.model.no_sync() if skips_sync else contextlib.nullcontext():
            compute_loss(batch).backward()

    def step(self, optimizer=None):
        for each in [optimizer] if optimizer else self.optimizers:
            each.step()
            each.zero_grad()


class Script:
    """Each method that takes `guarded` is one way to write the loop. The fault counts backward passes."""

    def __init__(self, engine, fault):
        self.fault = fault
        net = GAN(fault)
        self.model = net.to(devices.own())
        if engine:
            options = {"find_unused_parameters": True} if engine == "ddp" else {}
            self.model, _ = engines.wrap(engine, net, **options)
        self.g = toy.sgd(net.generator.parameters())
        self.d = toy.sgd(net.critic.parameters())

    def run(self, way, is_guarded=True):
        torch.manual_seed(ranks.rank())
        guard = contextlib.nullcontext(Unguarded(self.model, [self.g, self.d]))
        if is_guarded:
            guard = Guarded(self.model, [self.g, self.d])
        with guard as guarded:
            for step in range(3):
                getattr(self, way)(guarded, toy.batch(step).to(devices.own()))
        return engines.full_weights(self.model)

    def backward(self, guarded, trains, batch, **options):
        self.fault.now += 1
        guarded.backward(lambda x: self.model(x, trains), batch, **options)

    def together(self, guarded, batch):
        self.backward(guarded, "critic", batch, accumulate=True)
        self.backward(guarded, "generator", batch)
        guarded.step()

    def in_turn(self, guarded, batch):
        self.d.zero_grad()
        self.backward(guarded, "critic", batch, optimizer=self.d)
        guarded.step(self.d)
        self.backward(guarded, "generator", batch, optimizer=self.g)
        guarded.step(self.g)

    def clearing_first(self, guarded, batch):
        """Each backward finds the other optimizer's stale gradients."""
        for trains, optimizer in [("critic", self.d), ("generator", self.g)]:
            optimizer.zero_grad()
            self.backward(guarded, trains, batch)
            optimizer.step()

    def stepping_last(self, guarded, batch):
        self.backward(guarded, "generator", batch, optimizer=self.g)
        self.d.zero_grad()
        self.backward(guarded, "critic", batch, optimizer=self.d)
        guarded.step(self.g)
        guarded.step(self.d)

    def accumulating(self, guarded, batch):
        self.backward(guarded, "critic", batch, optimizer=self.d, accumulate=True)
        self.backward(guarded, "generator", batch, optimizer=self.g, accumulate=True)
        self.backward(guarded, "critic", -batch, optimizer=self.d)
        self.backward(guarded, "generator", -batch, optimizer=self.g)
        guarded.step(self.d)
        guarded.step(self.g)


WAYS = ["together", "in_turn", "clearing_first", "stepping_last", "accumulating"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.in_ci(engine=["ddp", "fsdp2"], way=["clearing_first", "stepping_last", "accumulating"])
def test_each_backward_is_recovered_exactly(engine, way):
    def case():
        expected = Script(engine, toy.Fault()).run(way, is_guarded=False)
        prepared.assert_equal(Script(engine, toy.Fault()).run(way), expected)
        for place, number in [("backward", 2), ("backward", 3), ("forward", 5)]:
            fault = toy.Fault(place, number, ranks=(ranks.world_size() - 1,))
            prepared.assert_equal(Script(engine, fault).run(way), expected)
            assert fault.fired == (ranks.rank() in fault.ranks)

    ranks.run(case, prepared.world_of(engine))


def test_weights_that_stayed_gathered_through_a_toggle_rule_out_a_redo():
    def case():
        script = Script("fsdp2", toy.Fault("forward", 0))
        net = script.model
        net.generator.unshard()
        for parameter in script.g.param_groups[0]["params"]:
            parameter.requires_grad_(False)
        with Guarded(net, [script.g, script.d]) as guarded:
            script.backward(guarded, "critic", toy.batch(0), optimizer=script.d)

    for error in ranks.errors(case):
        assert error.startswith("OutOfMemoryError") and "or toggle" in error


def test_gradients_that_were_too_large_to_copy_end_in_an_error_on_all_ranks(monkeypatch):
    monkeypatch.setattr(earlier_gradients, "COPIED_BYTES", 0)
    # The generator's backward has added to the critic's waiting gradients by the time that it fails.
    fault = toy.Fault("backward", 3, block=0)
    for error in ranks.errors(lambda: Script("fsdp2", fault).run("accumulating")):
        assert "OutOfMemoryError" in error and "of which there is no copy" in error, error


def test_only_the_optimizer_whose_batch_had_no_loss_is_left_out():
    def case():
        script = Script("ddp", toy.Fault())
        with Guarded(script.model, [script.g, script.d]) as guarded:
            script.in_turn(guarded, toy.batch(0))
            before = engines.full_weights(script.model)
            script.backward(guarded, "critic", toy.batch(1), optimizer=script.d)
            guarded.backward(lambda x: None, toy.batch(1), optimizer=script.g)
            guarded.step(script.d)
            guarded.step(script.g)
        after = engines.full_weights(script.model)
        return {name.split(".")[0] for name in before if not before[name].equal(after[name])}

    assert ranks.run(case) == [{"critic"}] * 2


@pytest.mark.parametrize("part", ["generator", "critic"])
def test_a_gradient_that_is_not_finite_is_found_in_either_optimizer(part):
    script = Script(None, toy.Fault())
    getattr(script.model, part).up.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(keepstep.NonFiniteError, match=f"first not finite in {part}.up"):
        script.run("in_turn")
    assert all(each.isfinite().all() for each in script.model.parameters())


def test_clipping_goes_by_the_optimizers_that_step():
    script = Script(None, toy.Fault())
    with Guarded(script.model, [script.g, script.d]) as guarded:
        script.backward(guarded, "generator", toy.batch(0), optimizer=script.g)
        gradients = [each.grad for each in script.model.generator.parameters()]
        expected = nn.utils.get_total_norm(gradients)
        assert guarded.step(script.g, max_grad_norm=0.01) == expected
    torch.testing.assert_close(nn.utils.get_total_norm(gradients), torch.tensor(0.01))


def test_bad_arguments_are_refused():
    script = Script(None, toy.Fault())
    with pytest.raises(keepstep.ConfigurationError, match="in the list twice"):
        Guarded(script.model, [script.g, script.g])
    with pytest.raises(keepstep.ConfigurationError, match="list of optimizers, and not of Block"):
        Guarded(script.model, [script.g, script.model.critic])
    with Guarded(script.model, script.g) as guarded:
        with pytest.raises(keepstep.ConfigurationError, match="none of this Guarded's optimizers"):
            guarded.step(script.d)
        with pytest.raises(keepstep.ConfigurationError, match="max_grad_norm takes a number above 0"):
            guarded.step(max_grad_norm=0)
        with pytest.raises(keepstep.ConfigurationError, match="divide_by takes a number above 0"):
            script.backward(guarded, "critic", toy.batch(0), divide_by="2")
