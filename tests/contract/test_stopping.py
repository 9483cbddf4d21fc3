"""A job that cannot go on stops on every rank, at once, with the cause."""

import signal

import pytest
import torch.distributed as dist

import keepstep
from keepstep._distributed.c10d import groups
from support import devices, ranks, toy
from support.drivers import Job

contract = pytest.mark.contract


def misbehaving(engine, deed, **options):
    def after_batch(index):
        if index == 0:
            # DeepSpeed uses groups of its own, and a rank cannot raise while NCCL connects an unused one.
            dist.barrier()
        if (index, ranks.rank()) == (1, 1):
            deed(job)

    job = Job(engine, toy.Net(), options=options, after_batch=after_batch)
    return job


@contract("fsdp1", every=True)
def test_a_collective_on_one_rank_is_named(driver, engine):
    for error in ranks.errors(lambda: driver.fit(misbehaving(engine, lambda _: dist.barrier()))):
        assert error.startswith("HangError: Ranks disagree at step") and "test_stopping.py:" in error, error


@contract("ddp", every=True)
def test_one_ranks_exception_between_batches_reaches_all(driver, engine):
    for error in ranks.errors(lambda: driver.fit(misbehaving(engine, lambda _: 1 / 0))):
        assert error.startswith("ZeroDivisionError") and "division by zero" in error, error


@contract("fsdp2")
def test_a_killed_rank_is_named(driver, engine):
    survivor, _ = ranks.outcomes(lambda: driver.fit(misbehaving(engine, lambda _: ranks.die())), grace=30)
    assert survivor.error.startswith("HangError: Rank 1 died"), survivor


@contract("ddp")
def test_weights_that_an_abort_under_nccl_has_left_unfinished_cannot_be_saved(driver, engine, monkeypatch):
    if not devices.IS_SIMULATED:
        # Composer's torch cannot load the simulated device, so gloo must pass for NCCL.
        monkeypatch.setattr(groups, "any_is_asynchronous", lambda: True)

    def case():
        def after_batch(_):
            if ranks.rank() == 1:
                ranks.die()
            dist.all_reduce(job.net.head.bias.data)
            job.net.head.bias.tolist()  # Under NCCL, the host waits only here.

        job = Job(engine, toy.Net(), after_batch=after_batch)
        with pytest.raises(keepstep.HangError, match="Rank 1 died"):
            driver.fit(job)
        job.net.state_dict()

    survivor, _ = ranks.outcomes(case, grace=30)
    assert survivor.error.startswith("CheckpointError: The process groups were aborted"), survivor


@contract("ddp", "zero2")
def test_drift_names_the_first_parameter_that_differs(driver, engine):
    accumulate = 4 if "zero" in engine else 1  # ZeRO's next step would overwrite the difference

    def case(nudge):
        def push(*_):
            job.net.blocks[1].up.bias.data.add_(nudge * ranks.rank())

        options = {"hang_report": {"check_drift_every": 1}}
        job = Job(engine, toy.Net(), options=options, accumulate=accumulate, after_batch=push)
        driver.fit(job)

    ranks.run(lambda: case(0))  # no false alarm
    for error in ranks.errors(lambda: case(1e-6)):
        assert error.startswith("DriftError") and "blocks.1.up.bias" in error, error


@contract("ddp")
def test_sigterm_on_one_rank_reaches_every_ranks_handler_after_the_same_step(driver, engine):
    def case():
        steps = []
        fault = toy.Fault()

        def optimizer(parameters):
            built = toy.sgd(parameters)
            built.register_step_post_hook(lambda *_: steps.append(fault.now))
            return built

        def loss(output, x):
            if (fault.now, ranks.rank()) == (2, 1):
                signal.raise_signal(signal.SIGTERM)
            return toy.error(output, x)

        def stop(*_):
            raise SystemExit(143)

        signal.signal(signal.SIGTERM, stop)
        with pytest.raises(SystemExit, match="143"):
            driver.fit(Job(engine, toy.Net(), loss=loss, optimizer=optimizer, before_batch=fault.set_step))
        return steps, signal.getsignal(signal.SIGTERM) is stop

    assert ranks.run(case) == [([0, 1, 2], True)] * 2
