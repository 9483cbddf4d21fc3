"""Checkpoints that must not be loaded: torn by a kill in mid-save, truncated, or holding code."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

import keepstep
from keepstep_lightning import KeepStep
from support import engines, lightning_runs, ranks, releases, toy


class WithAdam(lightning_runs.Module):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(engine, epochs, kind=lightning_runs.Module, guarded=True, resume=None, save=None):
    lightning_runs.let_fsdp1_save_on_cpu()
    strategy = lightning_runs.strategy(
        engine, **({"state_dict_type": "sharded"} if engine == "fsdp1" else {})
    )
    trainer = lightning_runs.trainer(strategy, [KeepStep()] * guarded, max_epochs=epochs)
    trainer.fit(module := kind(), toy.loader(2), ckpt_path=resume)
    if save:
        trainer.save_checkpoint(save)
        assert "save_checkpoint" not in vars(strategy)
    return module.weights


def tear(*patterns):
    """As if only these files had been overwritten."""
    shutil.rmtree("torn", ignore_errors=True)
    shutil.copytree("old", "torn")
    files = [file for pattern in patterns for file in Path("new").rglob(pattern)]
    assert files
    for file in files:
        shutil.copy(file, "torn" / file.relative_to("new"))


def assert_refused(engine, cause, world=2, **options):
    for error in ranks.errors(lambda: fit(engine, 3, resume="torn", **options), world):
        assert error.startswith("CheckpointError") and cause in error, error


@pytest.mark.parametrize("engine", engines.cases("fsdp1", "fsdp2", "zero2", "zero3"))
@pytest.mark.in_ci(engine=["fsdp2", "zero2"])
def test_files_from_different_steps_are_refused(engine):
    ranks.run(lambda: [fit(engine, 1, save="old"), fit(engine, 2, save="new")])
    is_zero = engine.startswith("zero")
    tear("zero_pp_rank_0_*" if is_zero else "__1_*")
    assert_refused(engine, "from different saves")
    tear("*model_states.pt" if is_zero else "*.distcp")  # whichever are written first
    assert_refused(engine, "step 4", world=1 if is_zero else 2)

    # The stamps hinder no resume, with or without keepstep.
    resumed = ranks.run(lambda: [fit(engine, 2, guarded=guarded, resume="old") for guarded in (True, False)])
    toy.assert_same(resumed[0], toy.reference(4, data=lambda step, rank: toy.batch(step % 2, rank)), "net.")


@pytest.mark.current
def test_a_torn_checkpoint_that_was_written_without_keepstep():
    options = {"kind": WithAdam, "guarded": False}
    ranks.run(lambda: [fit("zero2", 1, save="old", **options), fit("zero2", 2, save="new", **options)])
    tear("zero_pp_rank_1_*")
    assert_refused("zero2", "optimizer step 4: zero_pp_rank_1", kind=WithAdam)


@pytest.mark.parametrize("engine", ["fsdp1", "fsdp2"])
@pytest.mark.in_ci(engine=["fsdp1"])
def test_a_truncated_fsdp_file_is_named(engine):
    ranks.run(lambda: fit(engine, 1, guarded=False, save="old"))
    for name in ("__1_0.distcp", "meta.pt" if engine == "fsdp1" else ".metadata"):
        shutil.copytree("old", "torn", dirs_exist_ok=True)
        os.truncate(file := Path("torn", name), file.stat().st_size // 2)
        assert_refused(engine, str(file))
    shutil.rmtree("torn")
    torch.save({"state_dict": toy.Net().state_dict()}, "torn")
    os.truncate("torn", 1000)
    assert_refused(engine, "torn is truncated")


class Note:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.current
@releases.needs("lightning", "2.6", "weights_only")
def test_a_single_file_is_unpickled_no_further_than_lightning_would():
    weights = lightning_runs.Module().state_dict()
    torch.save({"state_dict": weights, "pytorch-lightning_version": "2.6.0", "note": Note()}, "one.ckpt")

    def case():
        for weights_only in (None, True):
            trainer = lightning_runs.trainer(
                lightning_runs.strategy("zero3", load_full_weights=True), [KeepStep()]
            )
            with pytest.raises(keepstep.CheckpointError, match=r"one\.ckpt cannot be read: UnpicklingError"):
                trainer.fit(
                    lightning_runs.Module(), toy.loader(1), ckpt_path="one.ckpt", weights_only=weights_only
                )

    ranks.run(case)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("options", [{}, {"auto_microbatch": False, "lockstep": False}])
@pytest.mark.filterwarnings("ignore:keepstep")
def test_the_checkpoint_that_is_saved_for_a_nan_has_none_or_is_not_written(options):
    module = lightning_runs.Module()
    module.net.head = torch.nn.Sequential(torch.nn.BatchNorm1d(toy.WIDTH), module.net.head)
    batches = [toy.batch(step) * (torch.nan if step == 2 else 1) for step in range(5)]
    callbacks = [OnExceptionCheckpoint(".", "last"), KeepStep(**options)]
    with pytest.raises(keepstep.NonFiniteError, match="The gradient at step 2"):
        trainer = lightning_runs.trainer("single", callbacks, enable_checkpointing=True)
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    assert Path("last.ckpt").exists() == (not options)
    if not options:
        assert all(values.isfinite().all() for values in torch.load("last.ckpt")["state_dict"].values())
