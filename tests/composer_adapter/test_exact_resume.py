"""A resumed run ends with the weights of an unbroken one, dropout and random transforms included."""

import signal

import pytest
import torch
from composer import Callback

from keepstep_composer import ExactResume, KeepStep
from support import composer_runs, noisy_data, placed_data, ranks, toy


def fit(engine, kind, callbacks, resume=None, **options):
    model = composer_runs.Model()
    model.net = noisy_data.net()
    options |= {"train_dataloader": noisy_data.loader(kind), "device_train_microbatch_size": noisy_data.SIZE}
    trainer = composer_runs.trainer(engine, callbacks, model, 12, load_path=resume, **options)
    noisy_data.seed(100 * bool(resume))
    try:
        trainer.fit()
    except SystemExit:
        trainer.save_checkpoint("preempted")
    return composer_runs.weights(trainer)


@pytest.mark.parametrize("kind", noisy_data.KINDS[:-1])  # Composer has a protocol of its own for datasets
@pytest.mark.parametrize("interval", ["1ba", "1ep"])
@pytest.mark.in_ci(kind=["workers", "stateful"], interval=["1ba"])
def test_from_every_checkpoint(kind, interval, caplog, pytestconfig):
    world = 1 if kind in ("shuffled", "generator") else 2  # Composer insists on a DistributedSampler
    steps = [5, 10] if interval == "1ep" else range(1, 11) if pytestconfig.getoption("--full") else [5, 7]

    def case():
        saving = {"save_folder": "saved", "save_filename": "{batch}", "save_interval": interval}
        unbroken = fit("ddp", kind, [KeepStep()], **saving)
        resumed = {n: fit("ddp", kind, [KeepStep()], f"saved/{n}") for n in steps}
        return noisy_data.differing(resumed, unbroken), caplog.text

    for differing, said in ranks.run(case, world):
        assert differing == [] and "ExactResume" not in said


def test_a_sharded_checkpoint_loads_with_and_without_keepstep():
    def case():
        options = {"fsdp": {"state_dict_type": "sharded"}}
        saving = {"save_folder": "saved", "save_interval": "7ba"}
        unbroken = fit("fsdp1", "workers", [ExactResume()], **options | saving)
        guards = {"guarded": [ExactResume()], "bare": []}
        resumed = {n: fit("fsdp1", "workers", each, "saved/ep1-ba7", **options) for n, each in guards.items()}
        return noisy_data.differing(resumed, unbroken)

    assert ranks.run(case) == [["bare"]] * 2


def test_a_user_who_leaves_out_the_random_state_is_not_warned(caplog):
    def case():
        saving = {"save_folder": "saved", "save_filename": "{batch}", "save_interval": "7ba"}
        fit("ddp", "shuffled", [KeepStep()], **saving)
        fit("ddp", "shuffled", [KeepStep()], "saved/7", load_ignore_keys=["rng"])
        return caplog.text

    (said,) = ranks.run(case, 1)
    assert "ExactResume" not in said


def test_sigterm():
    class Preempting(Callback):
        def after_forward(self, state, logger):
            if (state.timestamp.batch, ranks.rank()) == (6, 1):
                signal.raise_signal(signal.SIGTERM)

    def unbroken_and_resumed():
        resumed = fit("fsdp1", "workers", [KeepStep()], "preempted")
        return noisy_data.differing({"": resumed}, fit("fsdp1", "workers", []))

    ranks.run(lambda: fit("fsdp1", "workers", [Preempting(), KeepStep()]))
    assert ranks.run(unbroken_and_resumed) == [[], []]


@pytest.mark.parametrize("kind", ["placed stream", "queue"])
def test_a_loader_that_composer_does_not_spin_is_left_to_the_user(kind):
    def rows_seen(start, callbacks, **options):
        seen = []

        class Noting(Callback):
            def before_forward(self, state, logger):
                seen.append(int(state.batch[0, 0]))

        loader = placed_data.LOADERS[kind](start)
        loader.collate_fn = lambda rows: torch.tensor(rows).float()[:, None].repeat(1, toy.WIDTH)
        options |= {"train_dataloader": loader, "device_train_microbatch_size": 1, "spin_dataloaders": False}
        composer_runs.trainer("ddp", [Noting(), *callbacks], composer_runs.Model(), 8, **options).fit()
        return seen

    def case():
        rows_seen(0, [KeepStep()], save_folder="saved", save_filename="{batch}", save_interval="5ba")
        return [rows_seen(5, callbacks, load_path="saved/5") for callbacks in ([], [KeepStep()])]

    assert ranks.run(case, 1) == [[[5, 6, 7], [5, 6, 7]]]
