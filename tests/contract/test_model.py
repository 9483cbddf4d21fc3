"""A healthy run is unchanged, the model's modes and parameters are guarded, and nothing stays installed."""

import contextlib
import re
import threading
import warnings

import pytest
import torch
from torch import nn

from keepstep._distributed.transport import linking
from support import devices, ranks, toy, traces
from support.drivers import Job

contract = pytest.mark.contract


@contract("ddp", "fsdp2", every=True)
def test_a_healthy_run_is_the_same_bit_for_bit(driver, engine):
    def trace_of(options):
        trace = []
        net = toy.Net()
        net.head = nn.Sequential(nn.Dropout(), net.head)
        traces.record_module_hooks(net, trace)
        job = Job(engine, net, options=options, validation=[toy.batch(9)])
        job.before_batch = lambda index: index or torch.manual_seed(0)
        job.after_batch = lambda _: trace.append(("random", traces.seen(devices.random_states())))
        weights = driver.fit(job).weights
        return [*trace, ("weights", {name: weight.tolist() for name, weight in weights.items()})]

    for guarded, bare in ranks.run(lambda: (trace_of({}), trace_of(None))):
        traces.assert_same_trace(guarded, bare)


class Distilling(toy.Net):
    """Starts in eval, as a pretrained model does. Either dropout would show in the weights."""

    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(1.0)
        self.teacher = nn.Sequential(toy.Block(), nn.Dropout(1.0)).requires_grad_(False)
        self.eval()

    def forward(self, x):
        return super().forward(x + self.drop(x)) + self.teacher(x)


@contract("fsdp1", every=True)
def test_the_student_trains_and_its_teacher_stays_in_eval(driver, engine):
    def case():
        job = Job(engine, Distilling())
        job.after_batch = lambda index: job.net.train(index % 2 == 0)
        return driver.fit(job).weights

    (model := Distilling().train()).teacher.eval()
    toy.assert_same(ranks.run(case), toy.reference(4, model=model))


@contract("ddp")
def test_a_cycle_that_is_made_in_the_run_does_no_harm(driver, engine):
    def case():
        job = Job(engine, toy.Net(), validation=[toy.batch(9)])
        job.before_batch = lambda _: setattr(job.net, "criterion", toy.HoldingLoss(job.net))
        return driver.fit(job).weights

    toy.assert_same(ranks.run(case), toy.reference(4))


class PositionsOnTheDevice(toy.Positions):
    def forward(self, x):
        with x.device:
            return super().forward(x)


@contract("fsdp1", "zero3", every=True)
def test_a_frozen_table_may_regrow(driver, engine):
    def case():
        net = toy.with_positions(toy.Net())
        net.blocks[1].up[0] = PositionsOnTheDevice()
        return driver.fit(Job(engine, net)).weights

    expected = toy.reference(4, model=toy.with_positions(toy.Net()))
    toy.assert_same(ranks.run(case), expected | {"blocks.1.up.0.table": toy.Positions().table})


@contract("fsdp2", "zero2", every=True)
def test_replacing_a_trainable_parameter_raises_at_the_assignment(driver, engine):
    def replace(head, _):
        head.bias = nn.Parameter(torch.zeros(toy.WIDTH))

    def case():
        (net := toy.Net()).head.register_forward_pre_hook(replace)
        driver.fit(Job(engine, net))

    for error in ranks.errors(case):
        assert re.match(
            r"ParameterError: .*Linear replaces .*head.bias at .*test_model.py:\d+.*in place", error
        )


@contract("ddp")
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_left_installed(driver, engine, fails):
    def case():
        net = toy.Net(fault := toy.Fault("forward", 1, ranks=(1,) * fails, error=KeyError))
        with pytest.raises(KeyError, match="injected") if fails else contextlib.nullcontext():
            driver.fit(Job(engine, net, before_batch=fault.set_step))
        registries = [hooks for m in net.modules() for hooks in (m._forward_pre_hooks, m._forward_hooks)]
        registries += [
            hooks for name, hooks in vars(nn.modules.module).items() if "registration_hooks" in name
        ]
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("keepstep")]
        return sum(map(len, registries)), len(threads), len(torch.distributed.distributed_c10d._world.pg_map)

    assert ranks.run(case) == [(0, 0, 1)] * 2


@contract("ddp", "fsdp1")
def test_a_job_whose_ranks_gloo_cannot_connect_trains_with_one_warning(driver, engine, monkeypatch):
    def unreachable(*_, **__):
        raise RuntimeError("no interface")

    def case():
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            weights = driver.fit(Job(engine, toy.Net())).weights
        return weights, [str(each.message) for each in seen if "keepstep" in str(each.message)]

    monkeypatch.setattr(linking, "start_gloo", unreachable)
    results = ranks.run(case)
    toy.assert_same([weights for weights, _ in results], toy.reference(4))
    (warning,) = results[0][1]
    assert "The job goes on without AutoMicrobatch" in warning
