"""After one rank's failure, the weights and the logs are those of a run that had enough memory."""

import pytest
import torch
import transformers as hf

import keepstep
from keepstep_transformers import KeepStep
from support import faults, ranks, releases
from support import transformers_recipes as recipes
from support import transformers_runs as runs


def tokens(output):
    return output.shape[0] * output.shape[1]


def once(call=1):
    failures = iter([0] * (call - 1) + [1])
    return {"rows": 0, "size": lambda _: next(failures, 0)}


# Each recipe, and its limit on rank 1. Only a split gets under a limit on rows.
CASES = {
    "accumulation": (recipes.accumulating, lambda: {"rows": 2, "phase": "backward"}),
    "lora": (recipes.lora, lambda: {"rows": 2}),
    "mixed loss": (recipes.subclass(recipes.MixedLoss), lambda: {"rows": 2}),
    "counter": (recipes.subclass(recipes.WarmingUp), once),
    "own step": (recipes.subclass(recipes.OwnStep), lambda: {"rows": 2}),
    "late counter": (recipes.subclass(recipes.CountingLate), lambda: once(2)),
    "bare backward": (recipes.subclass(recipes.BareBackward), lambda: {"rows": 2}),
    "two backwards": (recipes.subclass(recipes.TwoBackwards), once),
    "sft": (recipes.sft, lambda: {"rows": 2}),
    "padding_free": (recipes.padding_free, lambda: {"rows": 25, "size": tokens}),
    "packing": (recipes.packing, lambda: {"rows": 50, "size": tokens}),
    "dpo": (recipes.dpo, lambda: {"rows": 4, "from_step": 0}),
    "dpo with lora": (recipes.dpo_with_lora, lambda: {"rows": 4, "from_step": 0}),
    "grpo": (recipes.grpo, lambda: {"rows": 2}),
    "grpo in whole groups": (recipes.grpo_in_whole_groups, lambda: {"rows": 2, "from_step": 0}),
    "reward model": (recipes.reward_model, lambda: {"rows": 4}),
    "similarity": (recipes.similarity, lambda: {"rows": 2}),
    "passing subclass": (recipes.subclass(recipes.Passing), lambda: {"rows": 2}),
    "negatives": (recipes.sentences, once),
    "cached negatives": (recipes.cached_negatives, lambda: once() | {"phase": "backward"}),
    "classifier in the loss": (recipes.classifier_in_loss, lambda: once() | {"phase": "backward"}),
}
# All others need no argument.
DECLARED = ["mixed loss", "similarity"]
# DeepSpeed needs one call of accelerator.backward, and no sharded engine takes a loss's own weights.
LEFT_OUT = {"bare backward": "zero", "two backwards": "zero", "classifier in the loss": ("zero", "fsdp")}
LEFT_OUT["cached negatives"] = "zero2"  # it refuses the loss's second backward, also without keepstep


def pytest_generate_tests(metafunc):
    if "name" not in metafunc.fixturenames:
        return
    pairs = [
        (name, engine)
        for name in CASES
        for engine in [None, *runs.ENGINES]
        if not (engine or "").startswith(LEFT_OUT.get(name, ()))
    ]
    metafunc.parametrize(("name", "engine"), pairs)


def skip_if_it_fails_alone(name, engine):
    """These older releases cannot run some recipes, with keepstep or without."""
    if name.startswith("dpo") and (engine or "").startswith("fsdp2") and releases.is_before("trl", "0.29"):
        pytest.skip("TRL wraps the reference model in FSDP1.")
    is_sentences = name in ("similarity", "negatives", "cached negatives")
    if is_sentences and engine == "zero3" and releases.is_before("transformers", "5.17"):
        pytest.skip("from_pretrained leaves the weights of this BERT unset.")
    if name == "classifier in the loss" and releases.is_before("sentence-transformers", "6"):
        pytest.skip("The loss's own gradients are never cleared, so no step can be redone.")


def guard(name):
    return KeepStep(auto_microbatch={"weight": "samples"} if name in DECLARED else True)


def trained(trainer):
    trainer.train()
    logs = runs.logs(trainer)
    if hasattr(trainer, "_stored_metrics"):
        # Older TRL logs the mean logit over tokens, whose count it does not tell.
        logs = [{name: value for name, value in entry.items() if "logits/" not in name} for entry in logs]
    return runs.weights(trainer), logs


@pytest.mark.in_ci(engine=[None, "ddp", "fsdp1", "fsdp2", "zero2", "zero3"])
@pytest.mark.oldest(name=["accumulation", "lora", "sft", "dpo"], engine=["ddp", "zero2"])
def test_the_run_ends_as_one_that_never_failed(name, engine):
    skip_if_it_fails_alone(name, engine)
    recipe, limit = CASES[name]

    def case():
        expected = trained(recipe(engine, []))
        trainer = recipe(engine, [guard(name)])
        fault = runs.RowLimit(trainer, **{"from_step": 1} | limit())
        runs.assert_alike(trained(trainer), expected)
        assert runs.metrics(trainer)["retries"] >= 1
        return fault.failures

    assert ranks.run(case, 2 if engine else 1)[-1]


@pytest.mark.parametrize("engine", runs.ENGINES)
def test_the_weights_are_those_of_one_process(engine):
    def case():
        runs.RowLimit(trainer := recipes.accumulating(engine, [KeepStep()]), 2, 1)
        return trained(trainer)

    (expected,) = ranks.run(lambda: trained(recipes.accumulating(None, [])), 1)
    for found in ranks.run(case):
        runs.assert_alike(found, expected)


@pytest.mark.parametrize("engine", runs.ENGINES)
@pytest.mark.parametrize(
    "job", ["lora", "sft", "padding_free", "packing", "dpo", "dpo with lora", "reward model", "similarity"]
)
@pytest.mark.in_ci(engine=["ddp", "fsdp2", "zero3"])
def test_a_recipes_weights_are_those_of_one_process(job, engine):
    skip_if_it_fails_alone(job, engine)
    recipe, limit = CASES[job]

    def case():
        fault = runs.RowLimit(trainer := recipe(engine, [guard(job)]), **{"from_step": 1} | limit())
        return trained(trainer)[0], fault.failures

    ((expected, _),) = ranks.run(lambda: trained(recipe(None, [])), 1)
    results = ranks.run(case)
    for found, _ in results:
        runs.assert_alike(found, expected)
    assert results[-1][1]


@releases.needs("trl", "0.29", "metrics that a split batch can give")
def test_a_metric_that_only_some_parts_report():
    def run(*callbacks):
        rows = runs.texts("prompt", "completion").add_column("label", [n % 3 == 0 for n in range(48)])
        trainer = recipes.kto(None, callbacks, rows)
        runs.RowLimit(trainer, 2 if callbacks else 8)
        weights, logs = trained(trainer)
        return weights, [{k: v for k, v in entry.items() if k != "rewards/margins"} for entry in logs]

    ((found, expected),) = ranks.run(lambda: (run(KeepStep(auto_microbatch={"weight": "samples"})), run()), 1)
    assert "logps/chosen" in expected[1][0]
    runs.assert_alike(found, expected)


def test_control_without_keepstep_the_peer_hangs():
    def case():
        runs.RowLimit(trainer := runs.trainer("fsdp2"), 2, 1)
        trainer.train()

    peer, failed = ranks.outcomes(case, grace=1)
    assert peer.status == "hang" and failed.error.startswith("OutOfMemoryError: CUDA"), (peer, failed)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero3"])
def test_in_batch_negatives_are_recomputed_under_a_budget(engine):
    skip_if_it_fails_alone("negatives", engine)

    def run(limit, *callbacks):
        trainer = recipes.sentences(engine, callbacks, per_device_train_batch_size=24)
        memory = faults.Memory(limit)
        with memory:
            trainer.train()
        return (runs.weights(trainer), runs.logs(trainer)), memory.peak, runs.metrics(trainer)

    def case():
        expected, need, _ = run(torch.inf)
        found, _, metrics = run(0.85 * need if ranks.rank() else torch.inf, KeepStep())
        runs.assert_alike(found, expected)
        assert metrics["recomputed_blocks"]

    ranks.run(case)


@pytest.mark.parametrize("kind", [recipes.BareBackward, recipes.TwoBackwards])
def test_deepspeed_needs_one_call_of_backward(kind):
    for error in ranks.errors(lambda: runs.trainer("zero2", [KeepStep()], kind=kind).train()):
        assert error.startswith("UnsupportedError") and "accelerator.backward, and only once" in error, error


class Steps(hf.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, args, state, control, **_):
        self.seen.append(state.global_step)


def test_auto_find_batch_size_acts_last_and_only_on_untrained_weights():
    def run(kind, rows, from_step):
        trainer = runs.trainer("ddp", [KeepStep(), steps := Steps()], kind=kind, auto_find_batch_size=True)
        runs.RowLimit(trainer, rows, from_step)
        try:
            trainer.train()
        except keepstep.OutOfMemoryError as error:
            return steps.seen, "no exact remedy is left" in str(error)
        return steps.seen, trainer._train_batch_size

    def case():
        return run(hf.Trainer, 2, 1), run(recipes.WarmingUp, 3, 0), run(recipes.WarmingUp, 3, 1)

    assert ranks.run(case) == [(([1, 2, 3], 4), ([1, 2, 3], 3), ([1], True))] * 2
