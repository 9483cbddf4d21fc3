"""A resume has the optimizer's state, and goes on at the next sample."""

import shutil
from itertools import chain
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.utils.data import IterableDataset

from keepstep_transformers import KeepStep
from support import ranks
from support import transformers_recipes as recipes
from support import transformers_runs as runs

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "max_steps": 4}
SAVING = {"save_strategy": "steps", "save_steps": 2}
SAVED = "out/checkpoint-2"


def weights(recipe, engine, is_guarded, start=None, **options):
    trainer = recipe(engine, [KeepStep()] * is_guarded, **ADAM, **({} if start else SAVING), **options)
    trainer.train(start)
    return runs.weights(trainer)


@pytest.mark.parametrize(
    ("recipe", "engine", "is_guarded", "world"),
    [
        ("accumulating", "zero2", False, 4),
        ("accumulating", "zero1", True, 1),
        ("accumulating", "zero3", True, 4),
        ("lora", "zero3", True, 1),
        ("lora", "zero2", False, 4),
    ],
)
@pytest.mark.oldest(world=[1])
def test_zero_at_another_world_size(recipe, engine, is_guarded, world):
    recipe = getattr(recipes, recipe)
    expected, _ = ranks.run(lambda: weights(recipe, engine, is_guarded))
    results = ranks.outcomes(lambda: weights(recipe, engine, True, SAVED), world)
    for result in results:
        assert result.status == "ok" and "Missing keys" not in result.output, result.output
        runs.assert_alike(result.value, expected)


@pytest.mark.parametrize("world", [2, 1])
def test_fsdp1s_shards_keep_adams_state(world):
    def case(is_guarded, start=None):
        return weights(
            runs.trainer, "fsdp1", is_guarded, start, fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"}
        )

    expected, _ = ranks.run(lambda: case(False))
    for found, bare in ranks.run(lambda: (case(True, SAVED), case(False, SAVED)), world):
        runs.assert_alike(found, expected)
        assert max((bare[name] - expected[name]).abs().max() for name in expected) > 1e-4


@pytest.mark.parametrize("world", [2, 1])
@pytest.mark.oldest(world=[2])
def test_fsdp2s_shards_keep_adams_state(world):
    """accelerate 1.11 alone would resume with a new optimizer."""

    def case(is_guarded, start=None):
        return weights(
            runs.trainer, "fsdp2", is_guarded, start, fsdp_config={"state_dict_type": "SHARDED_STATE_DICT"}
        )

    expected, _ = ranks.run(lambda: case(False))
    for found in ranks.run(lambda: case(True, SAVED), world):
        runs.assert_alike(found, expected)


@pytest.mark.parametrize("engine", runs.ENGINES)
def test_a_checkpoint_loads_with_keepstep_and_without(engine):
    def case():
        expected = weights(runs.trainer, engine, True)
        torch.distributed.barrier()
        runs.assert_alike(
            [weights(runs.trainer, engine, own, SAVED) for own in (True, False)], [expected] * 2
        )

    ranks.run(case)
    assert "keepstep" not in Path(SAVED, "trainer_state.json").read_text().lower()
    assert torch.load(Path(SAVED, "keepstep.pt"), weights_only=True)["keepstep"]["version"] == 1


def test_a_damaged_file_of_ours_costs_a_warning():
    def case():
        expected = weights(runs.trainer, None, True)
        Path(SAVED, "keepstep.pt").write_bytes(b"PK")
        with pytest.warns(UserWarning, match="keepstep.pt is damaged"):
            runs.assert_alike(weights(runs.trainer, None, True, SAVED), expected)

    ranks.run(case, 1)


class Rows(IterableDataset):
    def __iter__(self):
        return ({"row": row} for row in range(ROWS))


class Noting(hf.Trainer):
    def compute_loss(self, model, inputs, **_):
        self.seen += inputs["row"].tolist()
        return model(torch.ones(1)).sum()


ROWS = 48


def rows_seen(batch, accumulation=1, start=None, stop=None, is_guarded=True, rows=None, **options):
    """By all ranks, in the order of training."""

    class Stopping(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == stop:
                control.should_save = control.should_training_stop = True

    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    options = {"max_steps": -1, "num_train_epochs": 2, "remove_unused_columns": False} | sizes | options
    engine = "ddp" if ranks.world_size() > 1 else None
    rows = rows or [{"row": row} for row in range(ROWS)]
    callbacks = [Stopping(), *[KeepStep()] * is_guarded]
    trainer = runs.trainer(engine, callbacks, lambda: torch.nn.Linear(1, 1), Noting, rows, **options)
    trainer.seen = []
    trainer.train(start and f"out/checkpoint-{start}")
    return trainer.seen


@pytest.mark.parametrize("is_guarded", [True, False])
@pytest.mark.oldest(is_guarded=[True])
def test_another_batch_size_or_accumulation_goes_on_at_the_next_sample(is_guarded):
    def case():
        whole = rows_seen(4, is_guarded=False)
        for stop, batch, accumulation in [
            (3, 8, 1),
            (3, 2, 1),
            (5, 3, 3),
            (12, 7, 1),
            (15, 4, 2),
            (11, 16, 1),
            (2, 3, 4),
        ]:
            first = rows_seen(4, stop=stop, is_guarded=is_guarded)
            assert first + rows_seen(batch, accumulation, stop) == whole, (stop, batch, accumulation)
            shutil.rmtree("out")
        assert rows_seen(4, stop=3, is_guarded=is_guarded) + rows_seen(8, start=3, is_guarded=False) != whole
        assert whole[:12] + rows_seen(5, start=3, stop=6) + rows_seen(5, start=6) == whole

    ranks.run(case, 1)


@pytest.mark.oldest
def test_another_number_of_ranks_goes_on_at_the_next_sample():
    first = [*chain(*ranks.run(lambda: rows_seen(2, stop=15)))]
    (rest,) = ranks.run(lambda: rows_seen(3, start=15), 1)
    assert sorted(first + rest) == sorted([*range(ROWS)] * 2)
    (first,) = ranks.run(lambda: rows_seen(4, stop=16), 1)
    assert sorted(chain(first, *ranks.run(lambda: rows_seen(4, start=16)))) == sorted([*range(ROWS)] * 2)


def test_a_stream_goes_on_at_the_next_sample():
    def case():
        first = rows_seen(4, stop=3, rows=Rows(), max_steps=12)
        return first + rows_seen(9, start=3, rows=Rows(), max_steps=7)

    assert ranks.run(case, 1) == [list(range(ROWS))]


def test_an_order_that_depends_on_the_batch_size_is_refused():
    def case():
        rows = [{"row": n, "input_ids": [0] * (1 + n % 5)} for n in range(ROWS)]
        options = {"rows": rows, "train_sampling_strategy": "group_by_length"}
        hf.trainer.default_data_collator = lambda rows: {"row": torch.tensor([each["row"] for each in rows])}
        first = rows_seen(4, stop=3, **options)
        assert len(first + rows_seen(4, start=3, **options)) == 2 * ROWS
        assert len(rows_seen(8, start=3, ignore_data_skip=True, **options)) == 2 * ROWS
        rows_seen(8, start=3, **options)

    (error,) = ranks.errors(case, 1)
    assert (
        error.startswith("CheckpointError")
        and "1 x 4 samples in a step" in error
        and "ignore_data_skip" in error
    ), error
