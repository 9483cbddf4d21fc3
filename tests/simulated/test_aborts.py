"""Hangs and deaths under NCCL: the job ends with the cause, and saves no unfinished weights."""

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
from keepstep._distributed.transport.mailbox import Mailbox
from keepstep.loop import Guarded
from keepstep_lightning import KeepStep
from support import devices, engines, lightning_runs, ranks, simcuda, toy


def ones(count):
    return torch.ones(count, device=devices.own())


def connected_group():
    """A group's first collective blocks the host, so these tests make it beforehand."""
    engines.join()
    group = dist.new_group()
    dist.barrier(group)
    return group


def train(after_step, steps=3, **options):
    model, optimizer = engines.wrap("ddp", toy.Net())
    with Guarded(model, optimizer, **options) as guarded:
        for step in range(steps):
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step).to(devices.own()))
            guarded.step()
            after_step(step)
    return engines.full_weights(model)


def fit_and_save_on_exception(module):
    callbacks = [KeepStep(health_check={"non_finite": False}), OnExceptionCheckpoint(".")]
    lightning_runs.fit(module, "ddp", callbacks, enable_checkpointing=True)


def test_weights_that_an_abort_has_left_unfinished_are_not_saved():
    class Dying(lightning_runs.Module):
        def training_step(self, x):
            if (self.global_step, ranks.rank()) == (2, 1):
                simcuda.sleep(60)
            return super().training_step(x)

        def on_train_batch_end(self, outputs, batch, index):
            if index == 2:
                # The hosts have voted and stepped, and the devices have yet to reduce.
                if ranks.rank() == 1:
                    ranks.die()
                torch.cuda.synchronize()

    right_weights = [toy.reference(steps)["head.weight"] for steps in (2, 3)]

    def case():
        module = Dying()
        good = Dying().state_dict()
        with pytest.warns(match="was not saved"), pytest.raises(keepstep.HangError, match="Rank 1 died"):
            fit_and_save_on_exception(module)
        for right in right_weights:
            assert not torch.allclose(module.net.head.weight.cpu(), right, atol=1e-4)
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


def test_a_rank_that_dies_while_its_heartbeat_is_awaited_is_named(monkeypatch):
    swap = Link.swap_heartbeat

    def swap_only_on_rank_0(*given):
        if ranks.rank() == 0:
            return swap(*given)
        return None

    def after_step(_):
        time.sleep(0.6)
        if ranks.rank() == 1:
            ranks.die()
        dist.all_reduce(ones(1))
        torch.cuda.synchronize()

    monkeypatch.setattr(Link, "swap_heartbeat", swap_only_on_rank_0)
    survivor, _ = ranks.outcomes(lambda: train(after_step), grace=30)
    assert survivor.error.startswith("HangError: Rank 1 died"), survivor


def test_an_error_while_the_peers_only_wait_in_a_vote_keeps_the_checkpoint():
    class Failing(lightning_runs.Module):
        def on_train_batch_start(self, batch, index):
            if (index, ranks.rank()) == (2, 1):
                time.sleep(0.5)
                raise ValueError("bad shard")

    errors = ranks.errors(lambda: fit_and_save_on_exception(Failing()))
    assert all(error.startswith("ValueError") and "bad shard" in error for error in errors), errors
    saved = torch.load("on_exception.ckpt", map_location="cpu")
    toy.assert_same([saved["state_dict"]], toy.reference(2), "net.")


def stray(group):
    dist.all_reduce(ones(3), group=group)


def test_a_deadlock_on_a_second_group_ends_and_names_the_call_that_is_stuck():
    def case():
        group = connected_group()

        def after_step(_):
            if ranks.rank() == 0:
                stray(group)
            dist.all_reduce(ones(5), group=group)
            dist.broadcast(ones(7), 0)
            torch.cuda.synchronize()

        train(after_step)

    line = inspect.getsourcelines(stray)[1] + 1
    for error in ranks.errors(case, deadline=15):
        assert error.startswith("HangError: Ranks disagree") and "broadcast" not in error, error
        assert "all_reduce of 3 float32" in error and f"test_aborts.py:{line} stray" in error, error


@pytest.mark.parametrize("hang_report", [True, False])
@pytest.mark.parametrize(
    ("issue", "named"),
    [
        (lambda: dist.all_reduce(ones(3 + ranks.rank())), "all_reduce of 4 float32"),
        (lambda: dist.broadcast(ones(3), ranks.rank()), "root 1"),
    ],
    ids=["size", "root"],
)
def test_collectives_that_differ_and_yet_finish_stop_the_job_at_the_next_vote(issue, named, hang_report):
    expected = f"(?s)Ranks disagree.*garbage.*{named}.*test_aborts.py:"
    if hang_report:
        expected += ".*arguments"

    def case():
        simcuda.let_mismatches_finish()
        steps = []

        def after_step(step):
            steps.append(step)
            issue()

        with pytest.raises(keepstep.HangError, match=expected):
            train(after_step, hang_report=hang_report)
        return steps

    assert ranks.run(case) == [[0], [0]]


def test_an_asynchronous_collective_may_straddle_a_vote():
    def case():
        group = connected_group()

        def after_step(step):
            if step == ranks.rank():
                dist.all_reduce(ones(1), group=group, async_op=True)

        return train(after_step)

    toy.assert_same(ranks.run(case), toy.reference(3))


def test_a_stalled_rank_is_named_and_a_wait_for_the_device_starts_no_survey(caplog, monkeypatch):
    steps_begun = []
    surveyed_steps = set()
    ask = Mailbox.ask

    def note_and_ask(*given):
        surveyed_steps.add(steps_begun[-1])
        return ask(*given)

    def after_step(step):
        steps_begun.append(step)
        # First all ranks wait for their devices, and then rank 0 alone. Only rank 1's stall is too long.
        if step == 0 or (step, ranks.rank()) == (1, 0):
            simcuda.sleep(2)
            torch.cuda.synchronize()
        if (step, ranks.rank()) == (2, 1):
            time.sleep(3.5)

    def case():
        weights = train(after_step, 4, hang_report={"slow_after": 2.5})
        return weights, surveyed_steps, caplog.text

    monkeypatch.setattr(Mailbox, "ask", note_and_ask)
    weights, surveyed, logs = zip(*ranks.run(case), strict=True)
    toy.assert_same(weights, toy.reference(4))
    assert set.union(*surveyed) == {2}
    assert "for rank 1, at step 3" in "".join(logs) and "test_aborts.py:" in "".join(logs)


def test_the_flight_recorder_names_a_device_that_is_behind_although_all_hosts_are_level(caplog):
    def real_record():
        """The simulated NCCL has no recorder, but gloo's is the same one."""
        gloo = dist.new_group(backend="gloo")
        shared = [None]
        if ranks.rank() == 0:
            work = dist.all_reduce(torch.ones(3), group=gloo, async_op=True)
            shared = [flight_recorder.oldest_unfinished()]
        dist.broadcast_object_list(shared)
        if ranks.rank() == 0:
            work.wait()
        else:
            dist.all_reduce(torch.ones(3), group=gloo)
        return shared[0]

    def case():
        engines.join()
        record = real_record()
        # This is what NCCL's recorder shows when rank 1's device has not come to the collective.
        flight_recorder.oldest_unfinished = lambda: record._replace(has_started=ranks.rank() == 0)
        train(lambda _: time.sleep(2), 1, hang_report={"slow_after": 1})
        return caplog.text

    told = "".join(ranks.run(case))
    assert "for rank 1, at step 1" in told and "its device is at all_reduce of [3], from" in told, told
    assert "test_aborts.py" in told.partition("its device is at")[2]
