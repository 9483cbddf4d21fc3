"""Real architectures under a budget of memory, against a run that had enough."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses as sentence_losses
from torch import nn

from support import losses
from support.losses import assert_recovers, remedy

SIZES = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}


def llama():
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=losses.VOCABULARY, **SIZES))
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_alpha=64))


def causal(model, batch):
    return model(batch["ids"], attention_mask=batch["mask"], labels=batch["labels"]).loss


def test_a_causal_model_with_lora_and_ragged_labels_is_split():
    assert remedy(assert_recovers(causal, build=llama)) == "split"


def test_one_packed_sequence_is_recomputed_although_its_blocks_fill_a_cache():
    def data(step):
        return losses.batch(step, rows=1, length=96)

    assert assert_recovers(causal, build=llama, data=data)["recomputed_blocks"]


@pytest.mark.parametrize("is_cached", [False, True])
def test_in_batch_negatives_of_sentence_transformers_are_recomputed(is_cached):
    Path("bert").mkdir()
    Path("bert/vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdef"]))
    transformers.BertTokenizerFast.from_pretrained("bert").save_pretrained("bert")
    transformers.BertModel(transformers.BertConfig(vocab_size=11, **SIZES)).save_pretrained("bert")

    def build():
        torch.manual_seed(0)
        model = SentenceTransformer("bert", device="cpu").train()
        if is_cached:
            return sentence_losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4)
        return sentence_losses.MultipleNegativesRankingLoss(model)

    def contrastive(loss, batch):
        return loss(
            [{"input_ids": batch[key], "attention_mask": batch["mask"]} for key in ("ids", "other")], None
        )

    assert remedy(assert_recovers(contrastive, 0.75, build=build, steps=2)) == "recomputed"


def test_a_resnet_with_batch_norm_is_recomputed():
    def build():
        torch.manual_seed(0)
        config = transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[16, 32], depths=[2, 2], num_labels=5
        )
        return transformers.ResNetForImageClassification(config)

    def data(step):
        draw = torch.Generator().manual_seed(step)
        return torch.randn(8, 3, 32, 32, generator=draw), torch.randint(5, (8,), generator=draw)

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[0]).logits, batch[1])

    assert remedy(assert_recovers(loss, 0.8, build=build, data=data)) == "recomputed"
