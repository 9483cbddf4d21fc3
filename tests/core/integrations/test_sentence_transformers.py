"""The stock trainer with get_peft_model(SentenceTransformer)."""

import os
from pathlib import Path

import deepspeed
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
from transformers import BertConfig, BertModel, BertTokenizerFast

import keepstep
from support import engines, ranks, toy

DATA = {"a": ["a b", "c", "d e", "f"], "b": ["b", "c d", "a", "e f"], "score": [0.1, 0.9, 0.4, 0.6]}
STEPS = 3


@pytest.fixture(autouse=True)
def tiny_bert(isolated):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]
    Path("bert").mkdir()
    Path("bert/vocab.txt").write_text("\n".join(words))
    BertTokenizerFast.from_pretrained("bert").save_pretrained("bert")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    BertModel(BertConfig(vocab_size=len(words), **sizes, **no_dropout)).save_pretrained("bert")


def train(engine, bind=True):
    torch.manual_seed(0)
    if engine == "single":
        del os.environ["LOCAL_RANK"]  # or the trainer wraps even one rank
    lora = LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    model = get_peft_model(SentenceTransformer("bert", device="cpu"), lora)
    arguments = Arguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo" if ranks.world_size() > 1 else None,
        per_device_train_batch_size=4 // ranks.world_size(),
        max_steps=STEPS,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        report_to=[],
        save_strategy="no",
    )
    optimizer = toy.sgd(model.parameters())
    data = Dataset.from_dict(DATA)
    trainer = SentenceTransformerTrainer(
        model, arguments, data, loss=CosineSimilarityLoss(model), optimizers=(optimizer, None)
    )
    if bind:
        trainer.override_model_in_loss = keepstep.bind_model
    if engine.startswith("zero"):
        # On CPU this trainer does not start DeepSpeed, so its compute_loss is driven from here.
        config = engines.zero_config(int(engine[-1]))
        trainer.model_wrapped = wrapped = deepspeed.initialize(
            model=model, optimizer=optimizer, config=config
        )[0]
        for _ in range(STEPS):
            wrapped.train()
            batch = trainer.data_collator([data[2 * ranks.rank()], data[2 * ranks.rank() + 1]])
            wrapped.backward(trainer.compute_loss(wrapped, batch))
            wrapped.step()
    else:
        trainer.train()
    return engines.full_weights(model), list(model.state_dict())


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3"])
@pytest.mark.in_ci(engine=["ddp", "zero3"])
def test_it_trains_to_the_weights_and_keys_of_one_process(engine):
    ((expected, keys),) = ranks.run(lambda: train("single", bind=False), world=1)
    results = ranks.run(lambda: train(engine))
    toy.assert_same([weights for weights, _ in results], expected)
    assert results[0][1] == keys


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_control_it_ends_in_a_recursion_error(engine):
    assert all(
        error.startswith("RecursionError") for error in ranks.errors(lambda: train(engine, bind=False))
    )
