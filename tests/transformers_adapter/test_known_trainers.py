"""The stock trainers' losses are split with no argument and with checkpointing on, or say why not."""

import inspect
from functools import partial

import pytest
import torch
import transformers as hf
import trl

from keepstep._integrations import stock_trainers
from keepstep_transformers import KeepStep
from support import architectures, ranks, releases
from support import transformers_recipes as recipes
from support import transformers_runs as runs


def stock(kind, name, engine, callbacks, **options):
    batch = architectures.batch(kind, rows=16)
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    return runs.trainer(engine, callbacks, partial(architectures.build, kind, name), rows=rows, **options)


def dpo(engine, callbacks, **options):
    return recipes.dpo(engine, callbacks, lambda: {"ref_model": runs.language_model(1)}, **options)


def with_margins(engine, callbacks, **options):
    trainer = recipes.reward_model(engine, callbacks, center_rewards_coefficient=0.1, **options)
    trainer.train_dataset = trainer.train_dataset.add_column("margin", [n % 3 / 2 for n in range(48)])
    return trainer


def flattened(engine, callbacks, collator=hf.DataCollatorWithFlattening, **options):
    trainer = runs.trainer(engine, callbacks, **options)
    trainer.train_dataset = [
        {"input_ids": row["input_ids"][: 3 + n % 4].tolist()} for n, row in enumerate(runs.token_rows())
    ]
    trainer.data_collator = collator()
    return trainer


KNOWN = {
    "causal": partial(stock, "CAUSAL_LM", "qwen2"),
    "masked": partial(stock, "MASKED_LM", "bert"),
    "seq2seq": partial(stock, "SEQ_TO_SEQ_CAUSAL_LM", "t5"),
    "classification": partial(stock, "SEQUENCE_CLASSIFICATION", "bert"),
    "token classification": partial(stock, "TOKEN_CLASSIFICATION", "bert"),
    "causal, smoothed": partial(stock, "CAUSAL_LM", "llama", label_smoothing_factor=0.1),
    "seq2seq, smoothed": partial(stock, "SEQ_TO_SEQ_CAUSAL_LM", "bart", label_smoothing_factor=0.1),
    "flattened": flattened,
    "sft": recipes.sft,
    "sft, dft": partial(recipes.sft, loss_type="dft"),
    "sft, packed": recipes.packing,
    "sft, padding_free": recipes.padding_free,
    "reward": recipes.reward_model,
    "reward with margins": with_margins,
    "dpo, precomputed": partial(dpo, precompute_ref_log_probs=True),
    "dpo, mixed and weighted": partial(
        dpo, loss_type=["sigmoid", "bco_pair"], use_weighting=True, ld_alpha=0.5
    ),
    **{
        f"dpo, {kind}": partial(dpo, loss_type=kind, label_smoothing=0.1)
        for kind in (*stock_trainers.DPO_OVER_PAIRS, "sft")
    },
    **{f"grpo, {kind}": partial(recipes.grpo, loss_type=kind) for kind in stock_trainers.GRPO},
}

if "chunked_nll" in inspect.getsource(trl.SFTTrainer):
    KNOWN["sft, chunked_nll"] = partial(recipes.sft, loss_type="chunked_nll")
    KNOWN["sft, nll"] = partial(recipes.sft, loss_type="nll")
# An older TRL does not have all of these losses.
for prefix, kind, names in [
    ("dpo", trl.DPOTrainer, stock_trainers.DPO_OVER_PAIRS),
    ("grpo", trl.GRPOTrainer, stock_trainers.GRPO),
]:
    if releases.is_before("trl", "1.20"):
        source = inspect.getsource(kind)
        for name in names:
            if f'"{name}"' not in source:
                del KNOWN[f"{prefix}, {name}"]
HAS_OLDER_DPO = releases.is_before("trl", "0.29")
if HAS_OLDER_DPO:
    del KNOWN["dpo, bco_pair"], KNOWN["dpo, sft"]
    KNOWN["dpo, mixed and weighted"] = partial(
        dpo, loss_type=["sigmoid", "hinge"], use_weighting=True, ld_alpha=0.5
    )
    KNOWN["dpo, cut short"] = partial(dpo, max_length=9, use_logits_to_keep=True)


class Limit:
    """Of the first layer's rows, or of a packed row's tokens, to about half."""

    def __init__(self, trainer):
        self.largest = 0
        for layer in trainer.model.modules():
            if isinstance(layer, torch.nn.Embedding) and layer.num_embeddings in (
                runs.VOCABULARY,
                architectures.VOCABULARY,
            ):
                layer.register_forward_hook(self._check)

    def _check(self, layer, _, output):
        if torch.is_grad_enabled() and output.shape[-1] == 16:
            size = len(output) if len(output) > 1 else output.shape[1] / 8
            self.largest = max(self.largest, size)
            if size > 0.7 * self.largest:
                raise torch.OutOfMemoryError("CUDA out of memory. (injected)")


def update(recipe, *callbacks):
    trainer = recipe(None, callbacks, activation_checkpointing=True, max_steps=2)
    start = runs.weights(trainer)
    if callbacks:
        Limit(trainer)
    trainer.train()
    return torch.cat(
        [(each - start[name]).flatten() for name, each in runs.weights(trainer).items()]
    ), runs.metrics(trainer)


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.oldest
def test_each_entry_against_the_unsplit_run(name):
    def case():
        (found, metrics) = update(KNOWN[name], KeepStep())
        (expected, _) = update(KNOWN[name])
        assert expected.norm() and (found - expected).norm() < 1e-4 * expected.norm()
        assert metrics["train_microbatch_size"] and metrics["retries"] <= 5

    ranks.run(case, 1)


class OwnHelper(trl.DPOTrainer):
    def _compute_loss(self, *args):
        return super()._compute_loss(*args)

    def dpo_loss(self, *args):
        return super().dpo_loss(*args)


class DroppingLabels(hf.Trainer):
    def compute_loss(self, model, inputs, **options):
        inputs["labels"][:, -1] = -100
        return super().compute_loss(model, inputs, **options)


def as_class(recipe, kind):
    def build(*args, **options):
        trainer = recipe(*args, **options)
        trainer.__class__ = kind
        return trainer

    return build


def with_a_loss_function(*args, **options):
    trainer = runs.trainer(*args, **options)
    trainer.compute_loss_func = lambda outputs, labels, **_: outputs.logits.mean().square()
    return trainer


UNKNOWN = {
    "loss_type=['aot']": partial(dpo, loss_type="aot"),
    "loss_type=['sigmoid', 'sft']": partial(dpo, loss_type=["sigmoid", "sft"]),
    "top_entropy_quantile": partial(recipes.grpo, top_entropy_quantile=0.5),
    "OwnHelper overrides": as_class(dpo, OwnHelper),
    "compute_loss_func": with_a_loss_function,
    "no unchanged field": partial(runs.trainer, kind=DroppingLabels),
    "does not return a stock loss": partial(runs.trainer, kind=recipes.MixedLoss),
    "may attend to another": partial(flattened, use_cache=True),
    "a label for its first token": partial(
        flattened, collator=partial(hf.DataCollatorWithFlattening, separator_id=1)
    ),
}
if HAS_OLDER_DPO:
    UNKNOWN["loss_type=['sft']"] = partial(dpo, loss_type="sft")
    UNKNOWN["rpo_alpha"] = partial(dpo, rpo_alpha=1.0)


@pytest.mark.parametrize("reason", UNKNOWN)
@pytest.mark.oldest
def test_any_other_stops_with_its_reason(reason):
    def case():
        trainer = UNKNOWN[reason](None, [KeepStep()])
        Limit(trainer)
        trainer.train()

    (error,) = ranks.errors(case, 1)
    assert error.startswith("OutOfMemoryError") and reason in error, error
    assert 'KeepStep(auto_microbatch={"weight": "samples"})' in error
