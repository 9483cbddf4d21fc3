import glob
import re

import pytest
import torch
from composer.checkpoint.load import load_resumption_checkpoint
from composer.checkpoint.save import save_checkpoint_to_disk, save_resumption_state_to_disk
from composer.utils import dist

from keepstep._guards import auto_microbatch
from keepstep_composer import AutoMicrobatch, KeepStep
from support import composer_runs, ranks, toy
from support.composer_runs import CHECKPOINTS, Model


def first_run(kind, callbacks):
    """Finds a size of 4, and saves after two batches."""
    model = Model(toy.Fault("forward", 0, ranks=(0, 1)))
    options = {"fsdp": CHECKPOINTS[kind], "save_folder": "saved", "save_interval": "2ba"}
    trainer = composer_runs.trainer(callbacks=callbacks, model=model, steps=2, **options)
    trainer.fit()
    trainer.close()
    return options | {"autoresume": True}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize(("saves", "resumes", "size"), [(False, True, 4), (True, True, 4), (True, False, 8)])
@pytest.mark.in_ci(kind=["sharded"])
def test_adding_or_removing_keepstep_resumes_and_only_keepstep_keeps_the_size(kind, saves, resumes, size):
    def case():
        options = first_run(kind, [KeepStep()] * saves)
        trainer = composer_runs.trainer(callbacks=[KeepStep()] * resumes, **options)
        assert int(trainer.state.timestamp.batch) == 2
        trainer.fit()
        assert trainer.state.device_train_microbatch_size == size
        return composer_runs.weights(trainer)

    toy.assert_same(ranks.run(case), composer_runs.reference())


@pytest.mark.parametrize(("given_to_fit", "size"), [("auto", 4), (None, 8)])
def test_the_size_is_restored_only_under_auto(given_to_fit, size):
    def case():
        options = first_run("sharded", []) | {"device_train_microbatch_size": 8}
        trainer = composer_runs.trainer(callbacks=[AutoMicrobatch()], **options)
        trainer.fit(device_train_microbatch_size=given_to_fit)
        return trainer.state.device_train_microbatch_size

    assert ranks.run(case) == [size, size]


def test_a_resumption_file_written_without_keepstep_loads():
    def case():
        first = composer_runs.trainer(steps=2)
        first.fit()
        save_resumption_state_to_disk(first.state, "saved/resumption.pkl")
        dist.barrier()
        second = composer_runs.trainer(callbacks=[KeepStep()])
        second.state.callbacks[:] = [c for c in second.state.callbacks if isinstance(c, KeepStep)]
        load_resumption_checkpoint(second.state, "saved/resumption.pkl")
        return int(second.state.timestamp.batch)

    assert ranks.run(case) == [2, 2]


def test_the_size_survives_composer_checkpoint_load_also_after_an_older_trainer_closes():
    def case():
        first = composer_runs.trainer("ddp", [KeepStep()], Model(toy.Fault("forward", ranks=(0,))), steps=2)
        first.fit()
        save_checkpoint_to_disk("saved", first.state, {"save_resumption_state": True})
        second = composer_runs.trainer("ddp", [KeepStep()])
        first.close()
        second.state.callbacks[:] = [c for c in second.state.callbacks if isinstance(c, KeepStep)]
        (folder,) = glob.glob("saved/*")
        load_resumption_checkpoint(second.state, f"{folder}/resumption.pkl")
        second.fit()
        return second.state.device_train_microbatch_size

    assert ranks.run(case, world=1) == [4]


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.in_ci(kind=["sharded"])
def test_the_remedy_is_kept_too(kind, caplog):
    class Rooted(Model):
        def loss(self, outputs, x):
            if self.fault.now == 0 and outputs.requires_grad and (failures := self.fault.skip) < 2:
                self.fault.skip = failures + 1
                raise torch.OutOfMemoryError
            return super().loss(outputs, x).sqrt()

    def case():
        options = {"fsdp": CHECKPOINTS[kind], "save_folder": "saved", "save_interval": "2ba"}
        first = composer_runs.trainer(callbacks=[KeepStep()], model=Rooted(), steps=2, **options)
        first.fit()
        first.close()
        composer_runs.trainer(
            callbacks=[KeepStep()], model=Rooted(), steps=3, autoresume=True, **options
        ).fit()
        return caplog.text

    assert re.search(r"resuming with \d blocks recomputed", ranks.run(case)[0])


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.in_ci(kind=["sharded"])
def test_a_regrown_table_is_kept(kind, monkeypatch):
    def with_positions():
        model = Model()
        toy.with_positions(model.net)
        return model

    def case():
        options = {"fsdp": CHECKPOINTS[kind], "save_folder": "saved", "save_interval": "2ba"}
        first = composer_runs.trainer(callbacks=[KeepStep()], model=with_positions(), steps=2, **options)
        first.fit()
        first.close()

        model = with_positions()
        regrown = []
        monkeypatch.setattr(model.net.blocks[1].up[0], "grow", regrown.append)
        composer_runs.trainer(callbacks=[KeepStep()], model=model, steps=3, autoresume=True, **options).fit()
        return regrown

    assert ranks.run(case) == [[], []]


@pytest.mark.parametrize(
    ("metadata", "said"),
    [
        ({"keepstep_microbatch": '{"recompute": 2, "world_size": 1, "device_memory_gib": 7}'}, "2 blocks"),
        ({"keepstep": "not an entry"}, "entry is damaged"),
    ],
)
def test_other_forms_of_the_metadata(metadata, said, caplog, monkeypatch, recwarn):
    monkeypatch.setattr(auto_microbatch, "_device_memory", lambda _: 7)

    def case():
        first = composer_runs.trainer("ddp", steps=2)
        first.fit()
        state = first.state.state_dict()
        state["metadata"] |= metadata
        second = composer_runs.trainer("ddp", [KeepStep()], steps=3)
        second.state.load_state_dict(state, second.logger)
        second.fit()
        return caplog.text + "".join(str(each.message) for each in recwarn)

    assert said in ranks.run(case, world=1)[0]
