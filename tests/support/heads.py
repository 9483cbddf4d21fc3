"""Language models whose logits are most of a step's memory, on one long sample."""

import peft
import torch

from support import architectures

WORDS = 8192
TOKENS = 256
LOGITS_BYTES = 4 * WORDS * TOKENS


def _build(kind, name, **options):
    sizes = {"vocab_size": WORDS}
    if name != "t5":
        sizes["max_position_embeddings"] = TOKENS
    return architectures.build(kind, name, **sizes | options)


def _with_lora(targets):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(_build("CAUSAL_LM", "llama"), config)


MODELS = {
    "llama": lambda: _build("CAUSAL_LM", "llama"),
    "tied": lambda: _build("CAUSAL_LM", "llama", tie_word_embeddings=True),
    "capped": lambda: _build("CAUSAL_LM", "gemma2"),
    "scaled": lambda: _build("CAUSAL_LM", "granite", logits_scaling=0.5),
    "lora": lambda: _with_lora(["q_proj"]),
    "lora on the head": lambda: _with_lora(["q_proj", "lm_head"]),
    "t5": lambda: _build("SEQ_TO_SEQ_CAUSAL_LM", "t5"),
    # accelerate's FSDP2 cannot shard the tied embeddings of an encoder and a decoder.
    "bart": lambda: _build("SEQ_TO_SEQ_CAUSAL_LM", "bart", tie_word_embeddings=False),
    "bert": lambda: _build("MASKED_LM", "bert"),
}


def rows(count):
    ids = torch.randint(3, WORDS, (count, TOKENS), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row.masked_fill(torch.arange(TOKENS) % 5 == 0, -100)} for row in ids]


def batch(step, rank=0):
    return {name: values[None] for name, values in rows(8)[2 * step + rank].items()}


def loss(model, batch):
    return model(**batch).loss
