"""Hangs and deaths under the model of NCCL: the job ends with the cause, and saves no unfinished weights."""

import inspect
import io
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint

import keepstep
from keepstep._distributed.c10d import flight_recorder
from keepstep._distributed.c10d.link import Link
from keepstep._distributed.mailbox import Mailbox
from keepstep.loop import Guarded
from keepstep_lightning import KeepStep
from support import engines, lightning_runs, ranks, toy
from support.nccl_model import Device


def train(after_step, steps=3, **options):
    model, optimizer = engines.wrap("ddp", toy.Net())
    with Guarded(model, optimizer, **options) as guarded:
        for step in range(steps):
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step))
            guarded.step()
            after_step(step)
    return engines.full_weights(model)


def fit_and_save_on_exception(module):
    callbacks = [KeepStep(health_check={"non_finite": False}), OnExceptionCheckpoint(".")]
    lightning_runs.fit(module, "ddp", callbacks, enable_checkpointing=True)


def test_weights_that_an_abort_has_left_unfinished_are_not_saved():
    class Dying(lightning_runs.Module):
        def training_step(self, x):
            if self.global_step == 2:
                self.gpu.is_stalled = ranks.rank() == 1
                self.gpu.run_ahead()
            return super().training_step(x)

        def on_train_batch_end(self, outputs, batch, index):
            if index == 2:  # the hosts have voted and stepped, and the devices have yet to reduce
                ranks.die() if ranks.rank() == 1 else self.gpu.synchronize()

    def case():
        module, good = Dying(), Dying().state_dict()
        Dying.gpu = Device()
        with pytest.warns(match="was not saved"), pytest.raises(keepstep.HangError, match="Rank 1 died"):
            fit_and_save_on_exception(module)
        assert module.net.head.weight.isnan().all()
        for save in (
            module.state_dict,
            module.net.head.state_dict,
            lambda: torch.save(module.net, io.BytesIO()),
        ):
            with pytest.raises(keepstep.CheckpointError, match="groups were aborted"):
                save()
        module.load_state_dict(good)
        return module.state_dict().keys() == good.keys() and not module.net.head._load_state_dict_post_hooks

    survivor, _ = ranks.outcomes(case, grace=30)
    assert survivor.value is True, survivor
    assert not Path("on_exception.ckpt").exists()


def test_a_rank_that_dies_while_its_pulse_is_awaited_is_named(monkeypatch):
    swap = Link.swap_pulse
    monkeypatch.setattr(Link, "swap_pulse", lambda *given: None if ranks.rank() else swap(*given))

    def case():
        device = Device()

        def after_step(_):
            time.sleep(0.6)
            if ranks.rank():
                ranks.die()
            device.run_ahead()
            dist.all_reduce(torch.ones(1))
            device.synchronize()

        train(after_step)

    assert ranks.outcomes(case, grace=30)[0].error.startswith("HangError: Rank 1 died")


def test_an_error_while_the_peers_only_wait_in_a_vote_keeps_the_checkpoint():
    class Failing(lightning_runs.Module):
        def on_train_batch_start(self, batch, index):
            if (index, ranks.rank()) == (2, 1):
                time.sleep(0.5)
                raise ValueError("bad shard")

    errors = ranks.errors(lambda: (Device(), fit_and_save_on_exception(Failing())))
    assert all(error.startswith("ValueError") and "bad shard" in error for error in errors), errors
    toy.assert_same([torch.load("on_exception.ckpt")["state_dict"]], toy.reference(2), "net.")


def stray(group):
    dist.all_reduce(torch.ones(3), group=group)


def test_a_deadlock_on_a_second_group_ends_and_names_the_call_that_is_stuck():
    def case():
        engines.join()
        device, group = Device(), dist.new_group()

        def after_step(_):
            device.run_ahead()
            if ranks.rank() == 0:
                stray(group)
            dist.all_reduce(torch.ones(5), group=group)
            dist.broadcast(torch.ones(7), 0)
            device.synchronize()

        train(after_step)

    line = inspect.getsourcelines(stray)[1] + 1
    for error in ranks.errors(case, deadline=15):
        assert error.startswith("HangError: Ranks disagree") and "broadcast" not in error, error
        assert "all_reduce of 3 float32" in error and f"test_aborts.py:{line} stray" in error, error


@pytest.mark.parametrize("hang_report", [True, False])
@pytest.mark.parametrize(
    ("issue", "named"),
    [
        (lambda: dist.all_reduce(torch.ones(3 + ranks.rank())), "all_reduce of 4 float32"),
        (lambda: dist.broadcast(torch.ones(3), ranks.rank()), "root 1"),
    ],
)
def test_collectives_that_differ_and_yet_finish_stop_the_job_at_the_next_vote(issue, named, hang_report):
    def case():
        device, steps = Device(finishes_mismatches=True), []

        def after_step(step):
            steps.append(step)
            device.run_ahead()
            issue()

        expected = f"(?s)Ranks disagree.*garbage.*{named}.*test_aborts.py:" + ".*arguments" * hang_report
        with pytest.raises(keepstep.HangError, match=expected):
            train(after_step, hang_report=hang_report)
        return steps

    assert ranks.run(case) == [[0], [0]]


def test_an_asynchronous_collective_may_straddle_a_vote():
    def after_step(step):
        if step == ranks.rank():
            dist.all_reduce(torch.ones(1), group=after_step.group, async_op=True)

    def case():
        engines.join()
        after_step.group = dist.new_group()
        return train(after_step)

    toy.assert_same(ranks.run(case), toy.reference(3))


def test_a_stalled_rank_is_named_and_a_wait_for_the_device_starts_no_survey(caplog):
    def case():
        Device()
        asked, ask = [], Mailbox.ask
        Mailbox.ask = lambda self, topic, *rest: asked.append(len(waits)) or ask(self, topic, *rest)
        waits = [3.5 * (ranks.rank() == 1), 2 * (ranks.rank() == 0), 2]  # the last on all, and first
        weights = train(lambda _: time.sleep(waits.pop() if waits else 0), 4, hang_report={"slow_after": 2.5})
        return weights, asked, caplog.text

    weights, asked, logs = zip(*ranks.run(case), strict=True)
    toy.assert_same(weights, toy.reference(4))
    assert {*asked[0], *asked[1]} == {0}  # only the last wait was longer than `slow_after`
    assert "for rank 1, at step 3" in "".join(logs) and "test_aborts.py:" in "".join(logs)


@pytest.mark.current
def test_the_flight_recorder_names_a_device_that_is_behind_although_all_hosts_are_level(caplog):
    def case():
        engines.join()
        if ranks.rank() == 0:
            work = dist.all_reduce(torch.ones(3), async_op=True)
            found = flight_recorder.oldest_unfinished()
        dist.distributed_c10d._get_default_store().set(f"seen{ranks.rank()}", "")
        dist.distributed_c10d._get_default_store().wait(["seen0"])
        work.wait() if ranks.rank() == 0 else dist.all_reduce(torch.ones(3))
        dist.broadcast_object_list(shared := [None if ranks.rank() else found])
        # What NCCL's recorder shows when rank 1's device has not come to the collective.
        Device()
        flight_recorder.oldest_unfinished = lambda: shared[0]._replace(has_started=ranks.rank() == 0)
        train(lambda _: time.sleep(2), 1, hang_report={"slow_after": 1})
        return caplog.text

    told = "".join(ranks.run(case))
    assert "for rank 1, at step 1" in told and "its device is at all_reduce of [3], from" in told, told
    assert "test_aborts.py" in told.partition("its device is at")[2]
