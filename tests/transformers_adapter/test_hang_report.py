"""What one rank does alone is named in this Trainer's words."""

import atexit
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as hf

from keepstep._distributed.c10d import groups
from keepstep._guards.hang_report import roll_call
from keepstep_transformers import KeepStep
from support import ranks
from support import transformers_runs as runs


def train(engine, event, deed):
    def hook(_, args, state, control, **__):
        if state.global_step == 1 and trainer.is_world_process_zero():
            deed(trainer, control)

    trainer = runs.trainer(engine, [KeepStep(), type("Eager", (hf.TrainerCallback,), {event: hook})()])
    trainer.train()


@pytest.mark.parametrize("event", ["on_step_end", "on_log", "on_step_begin"])
@pytest.mark.parametrize(
    ("engine", "method"), [("fsdp2", "save_model"), ("zero3", "save_model"), ("ddp", "evaluate")]
)
def test_a_call_from_a_callback(engine, method, event):
    for error in ranks.errors(lambda: train(engine, event, lambda trainer, _: getattr(trainer, method)())):
        assert error.startswith("HangError: Ranks disagree") and "test_hang_report.py:" in error, error
        assert f"trainer.{method} is collective: call it on every rank, not under `is_world_process" in error


@pytest.mark.parametrize("event", ["on_step_end", "on_log"])
@pytest.mark.parametrize(
    "flag", ["should_training_stop", "should_epoch_stop", "should_save", "should_evaluate"]
)
def test_control_that_is_set_on_one_rank(flag, event):
    for error in ranks.errors(lambda: train("fsdp2", event, lambda _, control: setattr(control, flag, True))):
        assert error.startswith("HangError: Ranks disagree at step 1"), error
        assert "`control` alike on every rank" in error, error
        if event == "on_step_end" or "stop" in flag:
            assert f"rank 0      control.{flag} = True" in error and "Look in Eager" in error, error


def test_with_whole_weights_one_rank_may_save_alone():
    ranks.run(lambda: train("ddp", "on_step_end", lambda trainer, _: trainer.save_model("alone")))
    assert Path("alone/model.safetensors").exists()


def test_with_whole_weights_one_rank_may_predict_a_batch_alone():
    def predict(trainer, _):
        batch = {"input_ids": torch.full((2, 3), 5)}  # labels would be counted on all ranks
        Path("logits").write_text(str(len(trainer.prediction_step(trainer.model, batch, False)[1])))

    ranks.run(lambda: train("ddp", "on_step_end", predict))
    assert Path("logits").read_text() == "2"


def test_a_slow_rank_is_waited_for():
    def case():
        trainer = runs.trainer("ddp", [KeepStep()])
        time.sleep(7 * ranks.rank())
        return trainer.evaluate()["eval_loss"]

    first, second = ranks.run(case)
    assert first == second > 0


@pytest.mark.parametrize(
    ("engine", "method"), [("fsdp2", "save_model"), ("zero3", "save_model"), ("ddp", "evaluate")]
)
def test_a_call_after_training_waits_as_long_as_a_collective_would(engine, method, caplog):
    def case():
        trainer = runs.trainer(engine, [KeepStep(hang_report={"slow_after": 1})], max_steps=1)
        trainer.train()
        groups.default_timeout = lambda: timedelta(seconds=3)
        if trainer.is_world_process_zero():
            try:
                getattr(trainer, method)()
            finally:
                assert f"for all ranks to call trainer.{method}" in caplog.text
        dist.barrier()

    error, _ = ranks.errors(case)
    assert error.startswith(f"HangError: Rank 1 did not call trainer.{method}"), error
    assert "test_hang_report.py:" in error and "not under `is_world_process_zero`" in error
    assert "rank 1      elsewhere" in error


def test_a_rank_that_has_ended_its_script_is_named_without_the_help_of_gloo(monkeypatch):
    exit_handlers = []

    def register(handler, *args, **_):
        if getattr(handler, "__module__", None) == roll_call.__name__:
            exit_handlers.append(lambda: handler(*args))

    def case():
        monkeypatch.setattr(groups, "is_gone", lambda _: False)  # NCCL cannot tell.
        monkeypatch.setattr(atexit, "register", register)
        trainer = runs.trainer("ddp", [KeepStep()], max_steps=1)
        trainer.train()
        if trainer.is_world_process_zero():
            trainer.evaluate()
        for handler in exit_handlers:
            handler()

    error = ranks.outcomes(case, grace=30)[0].error
    assert error.startswith("HangError: Rank 1 did not call trainer.evaluate"), error
    assert "rank 1      has exited" in error, error


def test_ranks_that_make_different_calls():
    def case():
        trainer = runs.trainer("fsdp2", [KeepStep()])
        (trainer.train if ranks.rank() else trainer.evaluate)()

    for error in ranks.errors(case):
        assert (
            error.startswith("HangError") and "0: trainer.evaluate" in error and "1: trainer.train" in error
        )


def test_a_rank_that_has_exited():
    def case():
        trainer = runs.trainer("ddp", [KeepStep()])
        dist.barrier()
        (ranks.die if ranks.rank() else trainer.evaluate)()

    error = ranks.outcomes(case, grace=30)[0].error
    assert error.startswith("HangError") and "rank 1      has exited" in error, error
