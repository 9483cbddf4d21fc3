"""A healthy run is unchanged, however the callback is given, and nothing stays installed."""

import copy
import gc
import pickle
import threading
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf

from keepstep import ConfigurationError, UnsupportedError
from keepstep_transformers import AutoMicrobatch, KeepStep, TrainMode
from support import ranks
from support import transformers_recipes as recipes
from support import transformers_runs as runs

EVENTS = [name for name in vars(hf.TrainerCallback) if name.startswith("on_")]


def recorder(events):
    def hook(name):
        return lambda _, args, state, control, logs=(), **__: events.append(
            (name, state.global_step, copy.copy(control), sorted(logs))
        )

    return type("Recorder", (hf.TrainerCallback,), {name: hook(name) for name in EVENTS})()


@pytest.mark.parametrize("engine", [None, *runs.ENGINES])
@pytest.mark.parametrize("recipe", ["accumulating", "sft", "dpo", "similarity"])
def test_the_same_weights_logs_and_events(engine, recipe):
    def run(*callbacks):
        steps = {"eval_strategy": "steps", "eval_steps": 2, "include_num_input_tokens_seen": "all"}
        trainer = getattr(recipes, recipe)(engine, [recorder(events := []), *callbacks], **steps)
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
        return (
            {name: w.tolist() for name, w in runs.weights(trainer).items()},
            runs.logs(trainer),
            events,
            loss,
        )

    for guarded, bare in ranks.run(lambda: (run(KeepStep()), run()), 2 if engine else 1):
        assert guarded == bare and len(bare[2]) > 20


WAYS_IN = {
    "an instance": lambda trainer: trainer.add_callback(KeepStep()),
    "the class": lambda trainer: trainer.add_callback(KeepStep),
    "the handler": lambda trainer: trainer.callback_handler.add_callback(KeepStep()),
    "single guards": lambda trainer: [trainer.add_callback(each) for each in (TrainMode(), AutoMicrobatch())],
    "a pickle": lambda trainer: trainer.add_callback(pickle.loads(pickle.dumps(KeepStep()))),
}


def test_each_way_to_add_the_callback_guards_an_evaluation_and_then_training():
    def case(add):
        add(trainer := runs.trainer(None))
        limits = [runs.RowLimit(trainer, 4, phase=phase) for phase in ("evaluation", "forward")]
        trainer.evaluate()
        trainer.train()
        return [limit.failures > 0 for limit in limits]

    assert ranks.run(lambda: [*map(case, WAYS_IN.values())], 1) == [[[True, True]] * len(WAYS_IN)]


def test_no_way_to_add_the_callback_searches_all_objects_for_the_trainer():
    def case():
        with mock.patch("keepstep_transformers._attaching.instances_of") as search:
            trainers = [runs.trainer(None, [KeepStep()])]
            for add in WAYS_IN.values():
                trainers.append(runs.trainer(None))
                add(trainers[-1])
            for trainer in trainers:
                trainer.evaluate()
                trainer.train()
        return search.call_count

    assert ranks.run(case, 1) == [0]


def test_a_callback_that_was_slipped_into_the_list_says_so():
    def case():
        (trainer := runs.trainer(None)).callback_handler.callbacks.append(KeepStep())
        with pytest.raises(ConfigurationError, match=r"KeepStep has missed the start.*add_callback"):
            trainer.train()

    ranks.run(case, 1)


def test_model_init_builds_the_model_that_is_guarded():
    def case():
        def build():
            model = runs.language_model()
            model.loss_holder = torch.nn.ModuleList([model])
            return model

        options = {"model_init": build, "train_dataset": runs.token_rows(), "callbacks": [KeepStep()]}
        (trainer := hf.Trainer(args=runs.arguments(None), **options)).train()
        (bare := runs.trainer(None)).train()
        runs.assert_alike(runs.weights(trainer), runs.weights(bare))

    ranks.run(case, 1)


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_but_the_entry_points_and_they_go_with_the_callback(fails):
    class FailsOnOneRank(hf.TrainerCallback):
        def on_log(self, args, state, control, **_):
            if fails and not state.is_world_process_zero:
                raise KeyError("only here")

    def case():
        gc.collect()
        owners = [hf.Trainer, hf.trainer, hf.GenerationMixin, torch.autograd]
        before = [dict(vars(owner)) for owner in owners]
        trainer = recipes.sft("ddp", [KeepStep(), FailsOnOneRank()], save_strategy="steps")
        with pytest.raises(KeyError, match=r"rank 1.*only here") if fails else torch.enable_grad():
            trainer.train()
        assert all(vars(o)[name] is old[name] for o, old in zip(owners, before, strict=True) for name in old)
        assert not [thread for thread in threading.enumerate() if thread.name.startswith("keepstep")]

        def shadowed():
            objects = [trainer, trainer.accelerator, trainer.callback_handler, trainer.optimizer]
            return {n for each in objects for n, v in vars(each).items() if "keepstep" in repr(v)[:80]}

        assert shadowed() - {"callbacks"} == {"train", "evaluate", "predict", "save_model", "_keepstep"}
        trainer.remove_callback(KeepStep)
        trainer.save_model()
        assert not shadowed()

    ranks.run(case)


def test_a_set_up_whose_step_cannot_be_redone_is_refused():
    def case():
        trainer = runs.trainer(None, [AutoMicrobatch()])
        trainer.args.optim = hf.training_args.OptimizerNames.GALORE_ADAMW_LAYERWISE
        with pytest.raises(UnsupportedError, match=r"AutoMicrobatch cannot run: .* steps during backward"):
            trainer.train()

    ranks.run(case, 1)


def test_a_trainer_may_have_no_model_between_runs_as_in_a_hyperparameter_search():
    def losses(callbacks):
        trainer = hf.Trainer(
            args=runs.arguments(None),
            model_init=lambda: runs.language_model(),
            train_dataset=runs.token_rows(),
            callbacks=callbacks,
        )
        found = []
        for _ in range(2):
            found.append(trainer.train().training_loss)
            trainer.model = trainer.model_wrapped = None
        return found

    ((bare, guarded),) = ranks.run(lambda: (losses([]), losses([KeepStep()])), 1)
    assert guarded == bare


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_a_deleted_trainers_model_is_freed(engine):
    def case():
        trainer = runs.trainer(engine, [KeepStep()])
        trainer.train()
        model = weakref.ref(trainer.model.lm_head)
        trainer.accelerator.free_memory()
        del trainer
        gc.collect()
        return model() is None

    assert ranks.run(case) == [True, True]


def test_a_report_lies_where_push_to_hub_does_not_look():
    def case():
        trainer = runs.trainer("ddp", [KeepStep()])
        trainer.model.lm_head.register_forward_hook(lambda *_: {}["a private text"])
        with pytest.raises(KeyError):
            trainer.train()

    ranks.run(case)
    assert [path.parts[1] for path in Path("out").rglob("*") if path.is_file()] == ["_keepstep"]
