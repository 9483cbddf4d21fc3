"""A tiny Llama and its data on disk, for the commands of fine-tuning tools."""

import json
import os
import random
from pathlib import Path

import safetensors.torch
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from support import launches

WORDS = [f"w{number}" for number in range(40)]
# A batch has 4 rows, and the model has 4 layers.
ROOM_FOR_TWO_LAYERS = 8
ROOM_FOR_HALF_A_BATCH = 2


def write_model_and_data():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<unk>", "<s>", "</s>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    words.add_special_tokens(list(special.values()))
    Path("model").mkdir()
    words.save("model/tokenizer.json")
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", **special}
    Path("model/tokenizer_config.json").write_text(json.dumps(tokenizer))
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    tokens = {"vocab_size": len(vocabulary), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **tokens)).save_pretrained("model")

    chance = random.Random(0)
    rows = []
    for _ in range(32):
        question = " ".join(chance.choices(WORDS, k=chance.randint(2, 6)))
        answer = " ".join(chance.choices(WORDS, k=chance.randint(2, 9)))
        rows.append({"instruction": question, "input": "", "output": answer, "text": f"{question} {answer}"})
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def short_of_memory(rows, rank=1):
    """The variables that give a rank so little room."""
    folder = Path(launches.__file__).parent / "short_of_memory"
    return {
        "PYTHONPATH": f"{folder}{os.pathsep}{os.environ.get('PYTHONPATH', folder)}",
        "SHORT_RANK": rank,
        "ROOM_FOR_ROWS": rows,
    }


def weights_in(folder):
    (file,) = Path(folder).glob("model.safetensors")
    return safetensors.torch.load_file(file)


def distance(folder, reference):
    """How far two runs' weights are apart, as a share of the reference's update."""
    start = weights_in("model")
    got = weights_in(folder)
    expected = weights_in(reference)
    error = torch.cat([(got[name] - expected[name]).flatten() for name in start]).norm()
    update = torch.cat([(expected[name] - start[name]).flatten() for name in start]).norm()
    assert update > 0
    return (error / update).item()
