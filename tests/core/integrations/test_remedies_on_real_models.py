"""Real architectures under a budget of memory, against a run that had enough."""

from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses as sentence_losses
from torch import nn

from support import engines, losses
from support.faults import Memory
from support.losses import assert_ranks_recover, assert_recovers, remedy

SIZES = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}


def llama():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=losses.VOCABULARY, **SIZES))
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_alpha=64))


def causal(model, batch):
    return model(batch["ids"], attention_mask=batch["mask"], labels=batch["labels"]).loss


def test_a_causal_model_with_lora_and_ragged_labels_is_split():
    losses.assert_is_split(causal, build=llama)


def test_one_packed_sequence_is_recomputed_although_its_blocks_fill_a_cache():
    def data(step):
        return losses.batch(step, rows=1, length=96)

    assert assert_recovers(causal, build=llama, data=data)["recomputed_blocks"]


def test_the_cache_of_an_encoder_and_decoder_is_left_alone_too():
    def build():
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_ff": 64, "d_kv": 8, "num_layers": 3, "num_heads": 2, "dropout_rate": 0}
        config = transformers.T5Config(vocab_size=losses.VOCABULARY, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)

    metrics = assert_recovers(
        causal, 0.6, build=build, data=partial(losses.batch, rows=1, length=128), steps=1
    )
    assert metrics["recomputed_blocks"] > 3  # some of the decoder's too


def test_a_routers_small_loss_is_recomputed_whatever_the_number_of_layers_and_experts():
    def build():
        torch.manual_seed(0)
        options = {"num_local_experts": 4, "num_key_value_heads": 2, "output_router_logits": True}
        config = transformers.MixtralConfig(
            vocab_size=losses.VOCABULARY, **SIZES | {"num_hidden_layers": 4}, **options
        )
        return transformers.MixtralForCausalLM(config)

    assert remedy(assert_recovers(causal, build=build, steps=1)) == "recomputed"


def test_positions_that_the_failing_batch_has_extended():
    def build():
        torch.manual_seed(0)
        rope = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 16}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **SIZES, **rope))

    def data(step):
        return losses.batch(step, length=24 + 4 * step)

    memory = Memory(0.9 * losses.need(causal, build, data))
    found, _ = losses.train(causal, build, data, memory=lambda step: memory if step else Memory())
    assert memory.failures
    torch.testing.assert_close(
        dict(found.named_buffers()), dict(losses.train(causal, build, data)[0].named_buffers())
    )


def save_bert(**options):
    Path("bert").mkdir()
    Path("bert/vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]))
    transformers.BertTokenizerFast.from_pretrained("bert").save_pretrained("bert")
    transformers.BertModel(transformers.BertConfig(vocab_size=11, **SIZES, **options)).save_pretrained("bert")


def ranking_loss(is_cached=False):
    torch.manual_seed(0)
    model = SentenceTransformer("bert", device="cpu").train()
    if is_cached:
        return sentence_losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4)
    return sentence_losses.MultipleNegativesRankingLoss(model)


def contrastive(loss, batch):
    return loss(
        [{"input_ids": batch[key], "attention_mask": batch["mask"]} for key in ("ids", "other")], None
    )


@pytest.mark.parametrize("is_cached", [False, True])
def test_in_batch_negatives_of_sentence_transformers_are_recomputed(is_cached):
    save_bert()
    build = partial(ranking_loss, is_cached)
    assert remedy(assert_recovers(contrastive, 0.75, build=build, steps=2)) == "recomputed"


def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[16, 32], depths=[2, 2], num_labels=5)
    return transformers.ResNetForImageClassification(config)


def images(step, rank=0):
    draw = torch.Generator().manual_seed(1000 * rank + step)
    return torch.randn(8, 3, 32, 32, generator=draw), torch.randint(5, (8,), generator=draw)


def classification(model, batch):
    return nn.functional.cross_entropy(model(batch[0]).logits, batch[1])


def test_a_resnet_with_batch_norm_is_recomputed():
    assert remedy(assert_recovers(classification, 0.8, build=resnet, data=images)) == "recomputed"


ENGINES = engines.cases("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.in_ci(engine=[])
def test_the_causal_model_on_an_engine(engine):
    units = (transformers.models.llama.modeling_llama.LlamaDecoderLayer,)
    assert "split" in remedy(assert_ranks_recover(engine, causal, build=llama, units=units, rows=4))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.in_ci(engine=[])
def test_in_batch_negatives_on_an_engine(engine):
    save_bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0)  # one process would draw other masks
    metrics = assert_ranks_recover(engine, contrastive, 0.75, ranking_loss, units=(transformers.BertLayer,))
    assert remedy(metrics) == "recomputed"


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.in_ci(engine=[])
def test_the_resnet_on_an_engine(engine):
    units = (transformers.models.resnet.modeling_resnet.ResNetBottleNeckLayer,)
    assert remedy(assert_ranks_recover(engine, classification, 0.8, resnet, images, units)) == "recomputed"
