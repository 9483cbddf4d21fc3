"""Trainers whose scripts have no callback of keepstep's, under `keepstep run`."""

import lightning
import pytest
import torch
import torch.distributed as dist

from keepstep.loop import Guarded
from support import engines, launches, lightning_runs, ranks, toy

LINE = (
    "keepstep is on, with AutoMicrobatch, ElasticResume, ExactResume, HangReport, HealthCheck, Lockstep, "
    "LossCycleGuard, ParameterGuard, TrainMode."
)


@pytest.fixture
def runs():
    from support import transformers_runs

    return transformers_runs


@pytest.fixture
def lines(caplog):
    """Returns a function that gives the lines which have said that keepstep is on."""
    caplog.handler.filters.clear()
    return lambda: [message for message in caplog.messages if message.startswith("keepstep is on")]


def ours(trainer):
    return [each for each in trainer.callback_handler.callbacks if "keepstep" in type(each).__module__]


@pytest.mark.current
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero3"])
@pytest.mark.in_ci(engine=["zero3"])
def test_transformers_recovers_and_the_watch_goes_on_after_it(engine, runs, lines):
    def unbroken():
        trainer = runs.trainer(None)
        trainer.train()
        return runs.weights(trainer)

    def job():
        launches.as_if_under_run("transformers.trainer")
        trainer = runs.trainer(engine)
        assert launches.is_watched()
        limit = runs.RowLimit(trainer, 2, from_step=1)
        trainer.train()
        trainer.evaluate()
        weights = runs.weights(trainer)
        assert launches.is_watched() and bool(limit.failures) == (ranks.rank() == 1)
        dist.destroy_process_group()
        assert not launches.is_watched()
        return weights, lines()

    (expected,) = ranks.run(unbroken, 1)
    for rank, (weights, said) in enumerate(ranks.run(job)):
        runs.assert_alike(weights, expected)
        assert said == [LINE] * (rank == 0)


@pytest.mark.current
def test_each_transformers_trainer_gets_one_callback(runs):
    from transformers import Trainer

    from keepstep_transformers import KeepStep

    def job():
        launches.as_if_under_run("transformers.trainer")
        args = runs.arguments(None)
        own_list = []
        first = Trainer(runs.language_model(), args, callbacks=own_list)
        assert own_list == []
        second = Trainer(runs.language_model(), args, callbacks=ours(first))
        asked = Trainer(runs.language_model(), args, callbacks=[KeepStep(lockstep=False)])
        by_position = Trainer(runs.language_model(), args, *[None] * 7, [])
        return [[isinstance(each, KeepStep) for each in ours(t)] for t in (first, second, asked, by_position)]

    assert ranks.run(job, 1) == [[[True]] * 4]


@pytest.mark.current
def test_a_run_that_cannot_be_guarded_goes_on_with_a_warning(runs):
    def job():
        launches.as_if_under_run("transformers.trainer")
        trainer = runs.trainer(None)
        with pytest.warns(UserWarning, match="No guard is on for this run"):
            type(trainer).train(trainer)
        return trainer.state.global_step

    assert ranks.run(job, 1) == [3]


@pytest.mark.parametrize("engine", ["ddp", "fsdp1"])
@pytest.mark.in_ci(engine=["ddp"])
def test_lightning_recovers_with_the_files_options(engine, lines):
    def job():
        launches.as_if_under_run(exact_resume=False)
        module = lightning_runs.Module(toy.Fault("backward", 2))
        weights = lightning_runs.fit(module, engine)
        assert launches.is_watched() and module.fault.fired == (ranks.rank() == 1)
        return weights, lines()

    for rank, (weights, said) in enumerate(ranks.run(job)):
        torch.testing.assert_close(weights, toy.reference(4, 2, lightning_runs.Module()))
        assert said == [LINE.replace("ExactResume, ", "")] * (rank == 0)


def test_an_error_in_a_trainer_is_raised_on_all_ranks_as_ever():
    def job():
        launches.as_if_under_run()
        lightning_runs.fit(lightning_runs.Module(toy.Fault("forward", 1, error=KeyError, message="x")), "ddp")

    for error in ranks.errors(job):
        assert error.startswith("KeyError: rank 1 raised KeyError")


def test_an_own_loop_beside_a_trainers_library_is_announced_at_its_first_backward(lines):
    def job():
        launches.as_if_under_run()
        model, _ = engines.wrap("ddp", toy.Net())
        before = lines()
        model(toy.batch(0)).sum().backward()
        return before, lines()

    assert ranks.run(job)[0] == ([], ["keepstep is on, with HangReport."])


def test_a_callback_is_announced_too_and_discovery_is_not(lines, monkeypatch):
    monkeypatch.delenv("KEEPSTEP")
    lightning.Trainer(**lightning_runs.QUIET).fit(lightning_runs.Module(), toy.loader(1))
    assert lines() == []
    off = dict.fromkeys(["auto_microbatch", "lockstep", "hang_report", "health_check"], False)
    model = toy.Net()
    for options in ({}, {}, off):
        with Guarded(model, **options):
            pass
    assert lines() == [
        LINE,
        "keepstep is on, with ElasticResume, ExactResume, LossCycleGuard, ParameterGuard, TrainMode.",
    ]


def test_a_job_goes_on_unwatched_if_a_rank_lacks_keepstep(caplog, monkeypatch):
    monkeypatch.setattr("keepstep._guards.hang_report.own_loop._PATIENCE_SECONDS", 1)

    def job():
        if ranks.rank() == 0:
            launches.as_if_under_run()
        engines.join()
        total = torch.ones(1)
        dist.all_reduce(total)
        return total.item(), launches.is_watched(), "rank 1 did not join" in caplog.text

    assert ranks.run(job) == [(2, False, True), (2, False, False)]
