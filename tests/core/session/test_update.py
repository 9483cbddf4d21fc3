"""The gate before the weights change, driven through a Session as an adapter would."""

from contextlib import closing, contextmanager

import pytest
import torch
from torch import nn

import keepstep
from keepstep._config import KeepStepOptions
from keepstep._guards import HangReport
from keepstep._session import Event, Host, HostSpec, LoopSpec, Result, Session, Step, StepSpec
from support import toy


class Pair(nn.Module):
    """Two networks that train in turn, as in a GAN."""

    def __init__(self, fault=None):
        super().__init__()
        self.first = toy.Net(fault, seed=0)
        self.second = toy.Net(fault, seed=1)


class PairHost(Host):
    def __init__(self, pair, optimizers):
        super().__init__(pair, HostSpec(world_size=1, accepts_no_loss=True))
        self._optimizers = optimizers

    def wrapped(self):
        return self.model

    def optimizers(self):
        return self._optimizers

    def device(self):
        return torch.device("cpu")

    def step_count(self):
        return 0


class NetStep(Step):
    def __init__(self, net, batch, spec):
        super().__init__(batch, spec)
        self.net = net

    def run(self, microbatch, backward):
        loss = None
        if self.net is not None:
            loss = toy.error(self.net(microbatch.batch), microbatch.batch)
        if backward:
            backward(loss, torch.Tensor.backward)
        return Result(loss)


class Job:
    def __init__(self, fault=None):
        self.pair = Pair(fault)
        self.nets = [self.pair.first, self.pair.second]
        self.optimizers = [toy.sgd(net.parameters()) for net in self.nets]

    @contextmanager
    def running(self):
        self.session = Session(PairHost(self.pair, self.optimizers), [KeepStepOptions()])
        with closing(self.session):
            self.session.emit(Event.MODEL_READY, Event.ENGINE_READY)
            with self.session.loop(LoopSpec(is_training=True)):
                yield self

    def train(self, index, step, closes_window=True, has_loss=True):
        spec = StepSpec(closes_window, optimizer=self.optimizers[index])
        net = self.nets[index] if has_loss else None
        self.session.train(NetStep(net, toy.batch(step), spec))

    def update(self, index):
        optimizer = self.optimizers[index]
        with self.session.update(optimizer, clears_gradients=True) as update:
            if update.is_allowed():
                optimizer.step()
                optimizer.zero_grad()
            return update.is_allowed()

    def assert_trained(self, index, steps, accumulate=1):
        def loss(model, x):
            return accumulate * toy.error(model(x), x)

        expected = toy.reference(steps, 1, toy.Net(seed=index), loss, accumulate=accumulate)
        toy.assert_same([dict(self.nets[index].named_parameters())], expected)


@pytest.mark.parametrize("failing", [0, 1])
def test_optimizers_that_take_turns_each_replay_their_own_window(failing):
    fault = toy.Fault("backward", step=(failing, 3), ranks=(0,))
    with Job(fault).running() as job:
        for first in (0, 2):
            for index in (0, 1):
                for step in (first, first + 1):
                    fault.set_step((index, step))
                    job.train(index, step, closes_window=step > first)
                job.update(index)
    assert fault.fired
    job.assert_trained(0, steps=4, accumulate=2)
    job.assert_trained(1, steps=4, accumulate=2)


def test_a_window_stays_open_while_another_optimizer_steps():
    with Job().running() as job:
        job.train(0, step=0, closes_window=False)
        job.train(1, step=0)
        job.update(1)
        job.train(0, step=1)
        job.update(0)
    job.assert_trained(0, steps=2, accumulate=2)
    job.assert_trained(1, steps=1)


@pytest.mark.parametrize("failing", ["the other window", "the open window"])
def test_a_failure_across_two_windows_is_refused(failing):
    fault = toy.Fault("backward", step=failing, ranks=(0,))
    refusal = "Cannot redo the step: it would lose gradients"
    with pytest.raises(keepstep.OutOfMemoryError, match=refusal), Job(fault).running() as job:
        job.train(0, step=0, closes_window=False)
        fault.set_step("the other window")
        job.train(1, step=0)
        job.update(1)
        fault.set_step("the open window")
        job.train(0, step=1)


def test_only_the_optimizer_whose_window_had_no_loss_is_vetoed():
    with Job().running() as job:
        job.train(0, step=0)
        job.train(1, step=0, has_loss=False)
        assert job.update(0)
        assert not job.update(1)
    job.assert_trained(0, steps=1)


def test_any_guard_may_veto(monkeypatch):
    monkeypatch.setattr(HangReport, "allows_update", lambda guard, window: False)
    with Job().running() as job:
        job.train(0, step=0)
        assert not job.update(0)
    job.assert_trained(0, steps=0)
