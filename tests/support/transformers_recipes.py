"""Jobs as people write them. Each takes an engine and callbacks, and returns a trainer that is ready."""

import functools

import safetensors.torch
import sentence_transformers as st
import torch
import transformers as hf
import trl
from peft import LoraConfig, get_peft_model
from sentence_transformers.sentence_transformer import losses

from support import ranks, releases
from support import transformers_runs as runs

releases.mend_trl()


def accumulating(engine, callbacks, **options):
    return runs.trainer(engine, callbacks, gradient_accumulation_steps=2, **options)


def lora(engine, callbacks, **options):
    def model():
        return get_peft_model(runs.language_model(), LoraConfig(r=2, target_modules="all-linear"))

    if engine == "zero3" and releases.is_before("deepspeed", "0.19.5"):
        # Such a DeepSpeed fails to recompute frozen layers in any other way, also without keepstep.
        options["activation_checkpointing_kwargs"] = {"use_reentrant": True}
    elif releases.is_before("transformers", "5.0"):
        options["activation_checkpointing_kwargs"] = {"use_reentrant": False}
    return runs.trainer(engine, callbacks, model, activation_checkpointing=True, **options)


class MixedLoss(hf.Trainer):
    """A sum over `num_items_in_batch` plus a mean over samples. It logs, counts and keeps a list."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.samples = 0
        self.penalties = []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        penalty = 20 * outputs.logits.square().mean()
        self.samples += len(inputs["input_ids"])
        self.penalties.append(penalty.item())
        self.log({"penalty": penalty.item()})
        return (loss + penalty, outputs) if return_outputs else loss + penalty

    def log(self, logs, *args):
        super().log(
            logs | {"samples": self.samples, "last": self.penalties[-1]} if "loss" in logs else logs, *args
        )


class Passing(hf.Trainer):
    """It only looks at what the stock loss gives, and counts."""

    calls = 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        self.calls += 1
        self.log({"confidence": outputs.logits.softmax(-1).amax(-1).mean().item()})
        return (loss, outputs) if return_outputs else loss

    def log(self, logs, *args):
        super().log(logs | {"calls": self.calls} if "loss" in logs else logs, *args)


class WarmingUp(hf.Trainer):
    """Its loss depends on how often it has been called."""

    calls = 0

    def compute_loss(self, model, inputs, **options):
        self.calls += 1
        return super().compute_loss(model, inputs, **options) * self.calls


class OwnStep(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = self.compute_loss(model, self._prepare_inputs(inputs), False, num_items_in_batch)
        self.accelerator.backward(loss)
        return loss.detach()


class CountingLate(hf.Trainer):
    """What steers its loss changes after backward."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.calls = 1
        self.baseline = torch.zeros(())
        self.history = [1.0]

    def training_step(self, model, inputs, *_):
        loss = model(**inputs).loss
        self.accelerator.backward(loss * (self.calls + self.baseline + len(self.history)) / 10)
        self.calls += 1
        self.baseline += 0.5
        self.history.append(loss.item())
        return loss.detach()


class BareBackward(hf.Trainer):
    def training_step(self, model, inputs, *_):
        (loss := model(**inputs).loss).backward()
        return loss.detach()


class TwoBackwards(hf.Trainer):
    def training_step(self, model, inputs, *_):
        self.accelerator.backward(loss := model(**inputs).loss)
        self.accelerator.backward(model(input_ids=inputs["input_ids"]).logits.square().mean())
        return loss.detach()


def subclass(kind):
    return functools.partial(accumulating, kind=kind)


def _trl(kind, config, engine, callbacks, rows, own, **options):
    if options.get("gradient_accumulation_steps", 1) > 1 and not callbacks:
        engine = releases.control_engine(engine)
    args = runs.arguments(engine, config, **{"activation_checkpointing": False} | options)
    own = {"processing_class": runs.tokenizer(), "callbacks": list(callbacks)} | own()
    return kind(model=runs.language_model(), args=args, train_dataset=rows, **own)


def sft(engine, callbacks, rows=None, **options):
    rows = runs.texts("prompt", "completion") if rows is None else rows
    own = {"eval_dataset": runs.texts("prompt", "completion", count=12)}
    return _trl(trl.SFTTrainer, trl.SFTConfig, engine, callbacks, rows, own.copy, **options)


padding_free = functools.partial(sft, padding_free=True, max_length=None)
packing = functools.partial(sft, packing=True, max_length=24, max_steps=2)


def dpo(engine, callbacks, own=lambda: {"ref_model": runs.language_model()}, **options):
    """At first the model equals its reference, so every pair has the same loss."""
    rows = runs.texts("prompt", "chosen", "rejected")
    return _trl(
        trl.DPOTrainer,
        trl.DPOConfig,
        engine,
        callbacks,
        rows,
        lambda: own() | {"eval_dataset": rows.take(8)},
        **options,
    )


def dpo_with_lora(engine, callbacks, **options):
    return dpo(engine, callbacks, lambda: {"peft_config": LoraConfig(r=2)}, **options)


def grpo(engine, callbacks, **options):
    def reward(completions, log_metric=None, **_):
        if log_metric is not None:  # TRL 0 has none.
            log_metric("generations", next(generations))
        return [float(sum(map(ord, text)) % 7) for text in completions]

    generations = iter(range(100))

    def own():
        return {"reward_funcs": reward}

    options |= {"num_generations": 2, "max_completion_length": 4, "gradient_accumulation_steps": 2}
    return _trl(trl.GRPOTrainer, trl.GRPOConfig, engine, callbacks, runs.texts("prompt"), own, **options)


def grpo_in_whole_groups(engine, callbacks, **options):
    """The advantages of a batch cancel out. On every other step they are all zero."""

    def reward(completions, trainer_state, **_):
        return [float(trainer_state.global_step % 2 * sum(map(ord, text)) % 7) for text in completions]

    options |= {"num_generations": 4, "max_completion_length": 3, "per_device_train_batch_size": 4}
    rows = runs.texts("prompt")

    def own():
        return {"reward_funcs": reward}

    return _trl(trl.GRPOTrainer, trl.GRPOConfig, engine, callbacks, rows, own, **options)


def kto(engine, callbacks, rows):
    """Without the default loss's KL term, which ties the rows together."""
    return _trl(
        trl.KTOTrainer,
        trl.KTOConfig,
        engine,
        callbacks,
        rows,
        lambda: {"ref_model": runs.language_model(1)},
        loss_type="apo_zero_unpaired",
    )


def reward_model(engine, callbacks, **options):
    args = runs.arguments(engine, trl.RewardConfig, **{"activation_checkpointing": False} | options)
    source = runs.language_model(num_labels=1)
    model = hf.LlamaForSequenceClassification(source.config)
    # Its own first weights would differ under ZeRO-3.
    model.model = source.model
    model.score.weight.data = source.lm_head.weight.data[:1].clone()
    own = {"processing_class": runs.tokenizer(), "callbacks": list(callbacks)}
    return trl.RewardTrainer(model, args, train_dataset=runs.texts("chosen", "rejected"), **own)


def sentences(engine, callbacks, loss="MultipleNegativesRankingLoss", adapt=lambda model: model, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    no_noise = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    folder = f"bert{ranks.rank()}"
    rows = runs.texts("first", "second")
    hf.integrations.deepspeed.unset_hf_deepspeed_config()  # of an earlier run in this process
    runs.tokenizer().save_pretrained(folder)
    bert = hf.BertModel(hf.BertConfig(vocab_size=runs.VOCABULARY, **sizes, **no_noise))
    bert.config.to_json_file(f"{folder}/config.json")  # `save_pretrained` would write on rank 0 alone
    safetensors.torch.save_model(bert, f"{folder}/model.safetensors")
    options["fsdp_config"] = {"transformer_layer_cls_to_wrap": "BertLayer"}
    args = runs.arguments(engine, st.SentenceTransformerTrainingArguments, **options)
    model = adapt(st.SentenceTransformer(folder, device="cpu"))
    extra = [16, 2] * (loss == "SoftmaxLoss")
    if "Ranking" not in loss:
        rows = rows.add_column("label", [n % 2 if extra else n % 5 / 4 for n in range(len(rows))])
    loss = getattr(losses, loss)(model, *extra)
    return st.SentenceTransformerTrainer(model, args, rows, rows.take(8), loss, callbacks=list(callbacks))


similarity = functools.partial(sentences, loss="CosineSimilarityLoss")
cached_negatives = functools.partial(sentences, loss="CachedMultipleNegativesRankingLoss")
classifier_in_loss = functools.partial(sentences, loss="SoftmaxLoss")
