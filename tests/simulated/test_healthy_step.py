"""On a device, a healthy step never makes the host wait, and needs no more memory than a bare one."""

import contextlib
import gc

import lightning
import pytest
import torch
from torch import nn

import keepstep_lightning
import keepstep_transformers
from keepstep.loop import Guarded
from support import devices, engines, lightning_runs, ranks, simcuda, toy, transformers_runs

ROWS = 2**13
WINDOW = 4
STEPS = 5
# Flags and checksums of a few bytes each, and the allocator's rounding of them. A batch has 256 kB.
SLACK = 2**15


def network():
    """With small buffers that change, a large one that does, and a large one that does not."""
    net = toy.Net()
    net.head = nn.Sequential(nn.BatchNorm1d(toy.WIDTH), nn.Dropout(), net.head)
    net.register_buffer("table", torch.ones(2**16))
    net.register_buffer("bank", torch.ones(2**16))
    net.register_forward_pre_hook(count_in_bank)
    return net


def count_in_bank(net, _):
    net.bank.add_(1)


class Meter:
    """Takes the first optimizer step's peak apart, and counts no sync in it, since it sets things up."""

    def __init__(self):
        self._counting = contextlib.ExitStack()
        self.peaks = []
        simcuda.reset_peaks()

    def step_ended(self, count):
        if count == 1:
            self.peaks.append(simcuda.statistics()["peak"])
            gc.collect()
            simcuda.reset_peaks()
            self.syncs = self._counting.enter_context(simcuda.counting_syncs(depth=3))
        elif count == STEPS:
            self._counting.close()
            self.peaks.append(simcuda.statistics()["peak"])

    def waits(self):
        """Without those for work that has other work queued behind it.

        keepstep reads values that it sent off a batch before, and ZeRO-3 limits the collectives in flight.
        """
        old_work = ("_distributed/late.py", "zero/")
        return {
            key: count
            for key, count in self.syncs.items()
            if not (key[0] == "event" and key[-1].startswith(old_work))
        }


def in_a_plain_loop(engine, is_guarded):
    meter = Meter()
    model, optimizer = engines.wrap(engine, network(), accumulate=WINDOW)

    def loss(x):
        return toy.error(model(x), x)

    with Guarded(model, optimizer) if is_guarded else contextlib.nullcontext() as guarded:
        for index in range(WINDOW * STEPS):
            batch = toy.batch(index, size=ROWS).to(devices.own(), non_blocking=True)
            is_last = (index + 1) % WINDOW == 0
            is_zero = engine.startswith("zero")
            if guarded:
                guarded.backward(loss, batch)
            elif is_zero:
                model.backward(loss(batch))
            else:
                loss(batch).backward()
            if is_zero:
                model.step()
            elif is_last:
                optimizer.step()
                optimizer.zero_grad()
            if is_last:
                meter.step_ended((index + 1) // WINDOW)
    return meter


def under_lightning(engine, is_guarded):
    meter = Meter()

    class Measuring(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if (index + 1) % WINDOW == 0:
                meter.step_ended((index + 1) // WINDOW)

    module = lightning_runs.Module()
    module.net = network()
    callbacks = [keepstep_lightning.KeepStep()] * is_guarded + [Measuring()]
    trainer = lightning_runs.trainer(engine, callbacks, accumulate_grad_batches=WINDOW)
    trainer.fit(module, toy.loader(WINDOW * STEPS, ROWS))
    return meter


def under_transformers(engine, is_guarded):
    meter = Meter()

    class Measuring(transformers_runs.hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            meter.step_ended(state.global_step)

    callbacks = [keepstep_transformers.KeepStep()] * is_guarded + [Measuring()]
    options = {"max_steps": STEPS, "gradient_accumulation_steps": 2, "logging_steps": 100}
    rows = transformers_runs.token_rows(80, length=128)
    transformers_runs.trainer(engine, callbacks, rows=rows, **options).train()
    return meter


@pytest.mark.parametrize("run", [in_a_plain_loop, under_lightning, under_transformers])
@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
@pytest.mark.in_ci(engine=["ddp", "zero3"])
def test_a_healthy_step_adds_no_sync_and_no_device_memory(run, engine):
    def measure(is_guarded):
        meter = run(engine, is_guarded)
        return meter.peaks, meter.waits()

    for bare, guarded in zip(
        ranks.run(lambda: measure(False)), ranks.run(lambda: measure(True)), strict=True
    ):
        assert sum(guarded[1].values()) <= sum(bare[1].values()), (guarded[1], bare[1])
        for guarded_peak, bare_peak in zip(guarded[0], bare[0], strict=True):
            assert guarded_peak <= bare_peak + SLACK


def test_a_rate_on_the_device_adds_no_sync_and_is_put_back_after_a_failure():
    def case():
        fault = toy.Fault("backward", 3, ranks=(0,))
        model = toy.Net(fault).to(devices.own())
        optimizer = toy.sgd(model.parameters())
        rate = optimizer.param_groups[0]["lr"] = torch.ones((), device=devices.own())
        batch = toy.batch(0).to(devices.own())

        def loss(x):
            rate.mul_(0.5)
            return toy.error(model(x), x)

        with Guarded(model, optimizer) as guarded:
            syncs = []
            for fault.now in range(4):
                with simcuda.counting_syncs(depth=3) as counted:
                    guarded.backward(loss, batch)
                syncs.append([key for key in counted if key[0] != "event"])
                guarded.step()
        return syncs[2], fault.fired, rate.item()

    assert ranks.run(case, world=1) == [([], True, 0.5**4)]
