"""Stock transformers models from tiny configs, whose ranks take different paths."""

import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

SEQ2SEQ = {"vocab_size": 32, "d_model": 8, "encoder_layers": 3, "decoder_layers": 2, "dropout": 0.0}
SEQ2SEQ |= {
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
SEQ2SEQ |= {"encoder_layerdrop": 0.4, "decoder_layerdrop": 0.4, "use_cache": False}
SEQ2SEQ |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SMALL | {"vocab_size": 32, "num_key_value_heads": 2, "use_cache": False}


def ids():
    return torch.randint(4, 31, (2, 6))


def text(_):
    return dict.fromkeys(["input_ids", "labels"], ids())


def bart():
    return hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ, max_position_embeddings=16)), text


def lora_bart():
    model = bart()[0]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return get_peft_model(
        model, LoraConfig(r=2, target_modules=["q_proj", "fc1"], init_lora_weights=False)
    ), text


def m2m100():
    config = hf.M2M100Config(
        **SEQ2SEQ, max_position_embeddings=16, attention_dropout=0.0, tie_word_embeddings=False
    )
    return hf.M2M100ForConditionalGeneration(config), text


def whisper():
    config = hf.WhisperConfig(**SEQ2SEQ, num_mel_bins=4, max_source_positions=4, max_target_positions=8)
    return hf.WhisperForConditionalGeneration(config), lambda _: {
        "input_features": torch.randn(2, 4, 8),
        "labels": ids(),
    }


def opt():
    sizes = {"ffn_dim": 8, "word_embed_proj_dim": 8, "max_position_embeddings": 16, "dropout": 0.0}
    return hf.OPTForCausalLM(hf.OPTConfig(**DECODER, **sizes, layerdrop=0.4)), text


def switch():
    """Its experts are modules, which are not called when no token picks them."""
    sizes = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_heads": 2, "num_experts": 12}
    layers = {
        "num_layers": 2,
        "num_decoder_layers": 2,
        "num_sparse_encoder_layers": 1,
        "num_sparse_decoder_layers": 1,
    }
    config = hf.SwitchTransformersConfig(
        **sizes, **layers, dropout_rate=0.0, decoder_start_token_id=0, use_cache=False
    )
    config.router_jitter_noise = 0.0  # it is applied in place, which ZeRO-3 alone gets wrong
    return hf.SwitchTransformersForConditionalGeneration(config), text


def llava():
    vision = hf.CLIPVisionConfig(**SMALL, image_size=4, patch_size=2)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**DECODER), image_token_id=31, image_seq_length=4
    )

    def batch(rank):
        inputs = text(rank)
        if rank == 1:
            inputs["input_ids"][:, :4] = 31
            inputs["pixel_values"] = torch.randn(2, 3, 4, 4)
        return inputs

    return hf.LlavaForConditionalGeneration(config), batch


def wav2vec2():
    """It has a workaround of its own: under FSDP it runs each layer, and discards what it drops."""
    convolutions = {
        "conv_dim": [4],
        "conv_stride": [2],
        "conv_kernel": [2],
        "num_conv_pos_embedding_groups": 2,
    }
    no_noise = dict.fromkeys(
        ["hidden_dropout", "activation_dropout", "attention_dropout", "mask_time_prob"], 0.0
    )
    config = hf.Wav2Vec2Config(**SMALL, **convolutions, **no_noise, num_conv_pos_embeddings=2, layerdrop=0.4)
    return hf.Wav2Vec2ForSequenceClassification(config), lambda _: {
        "input_values": torch.randn(2, 16),
        "labels": torch.tensor([0, 1]),
    }


def built(build):
    torch.manual_seed(0)
    model, inputs = build()
    layers = {
        type(m) for m in model.modules() if isinstance(m, hf.modeling_layers.GradientCheckpointingLayer)
    }

    def batch(step, rank):
        torch.manual_seed(100 * step + rank)
        return inputs(rank)

    return model.train(), batch, tuple(layers)
