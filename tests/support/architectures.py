"""Any architecture of transformers at a tiny size, with a batch whose rows differ in their labels."""

import contextlib

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 40
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size",
    16: "hidden_size n_embd d_model dim word_embed_proj_dim embedding_size pooler_hidden_size emb_dim",
    24: """intermediate_size n_inner ffn_dim d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size""",
    8: "head_dim d_kv rotary_dim patch_size num_mel_bins",
    4: "num_experts num_local_experts n_routed_experts",
    2: """num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers
        num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_experts_per_tok eos_token_id""",
    1: "bos_token_id",
    64: "max_position_embeddings n_positions max_target_positions",
    6: "max_source_positions",
    32: "image_size",
}
_SPECIAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "swin": {"depths": [1, 1], "num_heads": [1, 2], "embed_dim": 8, "window_size": 2, "hidden_size": None},
    "swinv2": {"depths": [1, 1], "num_heads": [1, 2], "embed_dim": 8, "window_size": 2, "hidden_size": None},
    "convnext": {"num_stages": 2, "depths": [1, 1], "hidden_sizes": [8, 16]},
    "convnextv2": {"num_stages": 2, "depths": [1, 1], "hidden_sizes": [8, 16]},
    "mamba": {"intermediate_size": None},
    "falcon_mamba": {"intermediate_size": None},
    "falcon": {"head_dim": None},
    "codegen": {"n_head": 4, "num_attention_heads": None, "rotary_dim": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "whisper": {"suppress_tokens": [], "begin_suppress_tokens": []},
    "deepseek_v3": {"head_dim": None, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}


def build(kind, name, **options):
    """With no dropout. `kind` names a table of `modeling_auto`."""
    default = transformers.AutoConfig.for_model(name)
    fields = default.to_dict()
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in fields}
    sizes |= {key: 0.0 for key, value in fields.items() if "drop" in key and isinstance(value, float)}
    sizes = {key: value for key, value in (sizes | _SPECIAL.get(name, {})).items() if value is not None}
    sizes |= {"pad_token_id": 0, "decoder_start_token_id": 1, "classifier_dropout": 0.0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **sizes | options)
    names = getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES")[name]
    model = getattr(transformers, names if isinstance(names, str) else names[0])(config)
    with contextlib.suppress(AttributeError):
        model.config.use_cache = False
    return model.train()


def batch(kind, rows=6, length=10):
    """Some rows have a label for their first token, so that a wrong shift shows too."""
    draw = torch.Generator().manual_seed(1)
    ids, other = torch.randint(3, VOCABULARY, (2, rows, length), generator=draw)
    ids[:, 3] = 2  # BART's classifier reads the end of a sequence.
    places = torch.arange(length)
    mask = places < 4 + torch.arange(rows)[:, None] ** 2 % (length - 3)
    is_ignored = ~mask | (places < torch.arange(rows)[:, None] % 3)
    inputs = {"input_ids": ids * mask, "attention_mask": mask.long()}
    if kind == "IMAGE_CLASSIFICATION":
        inputs = {"pixel_values": torch.randn(rows, 3, 32, 32, generator=draw)}
    elif kind == "SPEECH_SEQ_2_SEQ":
        inputs = {"input_features": torch.randn(rows, 8, 12, generator=draw)}
    if kind in ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION"):
        return inputs | {"labels": (other[:, 0] % 2).masked_fill(torch.arange(rows) == 1, -100)}
    labels = other % 2 if kind == "TOKEN_CLASSIFICATION" else other
    return inputs | {"labels": labels.masked_fill(is_ignored, -100)}


def packed_batch():
    ids = batch("CAUSAL_LM")["input_ids"][:, :4]
    rows = [{"input_ids": row[: 2 + index % 3].tolist()} for index, row in enumerate(ids)]
    return dict(transformers.DataCollatorWithFlattening()(rows))
