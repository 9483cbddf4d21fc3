"""The real transformers Trainer on CPU ranks, with tiny models and their data."""

import os
import random

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import transformers_on_cpu
from support import engines, ranks, releases

ENGINES = ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"]
GLOBAL_BATCH = 8
VOCABULARY = 32


def arguments(engine, kind=hf.TrainingArguments, **options):
    """`engine` is None for one process. Make them before the model: `from_pretrained` looks for ZeRO-3."""
    if engine is None:
        os.environ.pop("LOCAL_RANK", None)
    own = (on_cpu := transformers_on_cpu.arguments()) | {
        "output_dir": "out",
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "max_steps": 3,
        "data_seed": 0,
        "optim": "sgd",  # unlike Adam, it shows a gradient of the wrong scale
        "learning_rate": 0.1,
        "per_device_train_batch_size": GLOBAL_BATCH // ranks.world_size(),
        "per_device_eval_batch_size": GLOBAL_BATCH // ranks.world_size(),
    }
    if engine in ("fsdp1", "fsdp2"):
        if on_cpu:
            transformers_on_cpu.allow_fsdp()
        config = {"version": int(engine[-1]), "sync_module_states": False} | options.pop("fsdp_config", {})
        own |= {"fsdp": True, "fsdp_config": config}
        if not hasattr(kind, "_apply_legacy_fsdp_to_config"):
            own |= _older_fsdp_arguments(config)
    elif engine in ENGINES[3:]:
        automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
        config = engines.zero_config(int(engine[-1]), stage3_gather_16bit_weights_on_model_save=True)
        own["deepspeed"] = config | dict.fromkeys(automatic, "auto")
    options.pop("fsdp_config", None)
    args = kind(**releases.renamed(kind, own | options))
    if engine is None:  # One process would take every device that it sees, and multiply the batch size.
        args._n_gpu = min(args.n_gpu, 1)
    return args


def _older_fsdp_arguments(config):
    """Older releases have other defaults, and leave the kind of state dict to accelerate's launcher."""
    os.environ["FSDP_STATE_DICT_TYPE"] = config.get("state_dict_type", "FULL_STATE_DICT")
    os.environ["FSDP_VERSION"] = str(config["version"])
    if config["version"] == 2:
        config = {"reshard_after_forward": True} | config
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": config}


def language_model(seed=0, **config):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **sizes | config))


def token_rows(count=64, length=10):
    """Rows differ in how many labels they have, so that a wrong weighting shows."""
    ids = torch.randint(4, VOCABULARY, (count, length), generator=torch.Generator().manual_seed(1))
    labels = ids.masked_fill(torch.arange(length) <= torch.arange(count)[:, None] % 7, -100)
    return [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]


def tokenizer():
    words = ["<pad>", "<unk>", "<s>", "</s>", *(f"w{n}" for n in range(4, VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}
    special["model_input_names"] = ["input_ids", "attention_mask"]
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=32, **special)


def texts(*columns, count=48):
    import datasets

    datasets.disable_progress_bars()
    dice = random.Random(0)

    def text():
        return "".join(f" w{dice.randrange(4, VOCABULARY)}" for _ in range(dice.randint(2, 7)))

    return datasets.Dataset.from_dict({column: [text() for _ in range(count)] for column in columns})


def trainer(engine, callbacks=(), model=language_model, kind=hf.Trainer, rows=None, **options):
    if options.get("gradient_accumulation_steps", 1) > 1 and not callbacks:
        engine = releases.control_engine(engine)
    args = arguments(engine, **options)
    rows = token_rows() if rows is None else rows
    return kind(model(), args, train_dataset=rows, eval_dataset=token_rows(12), callbacks=list(callbacks))


def weights(trainer):
    return engines.full_weights(trainer.model if trainer.is_fsdp_enabled else trainer.model_wrapped)


def logs(trainer):
    """Without times, and without keepstep's own metrics."""
    ignored = ("runtime", "second", "time", "keepstep/", "flos")
    entries = [
        {name: value for name, value in entry.items() if not any(word in name for word in ignored)}
        for entry in trainer.state.log_history
    ]
    return [entry for entry in entries if entry.keys() - {"step", "epoch"}]


def metrics(trainer):
    history = trainer.state.log_history
    return {
        name.removeprefix("keepstep/"): v for e in history for name, v in e.items() if "keepstep/" in name
    }


class RowLimit:
    """On the last rank, the model's last MLP takes only so many rows, from a step on. Probes need less."""

    def __init__(self, trainer, rows, from_step=0, phase="forward", size=len):
        self._trainer = trainer
        self._rows = rows
        self._from_step = from_step
        self._phase = phase
        self._size = size
        self.failures = 0
        layers = [
            m
            for m in trainer.model.modules()
            if type(m).__name__.endswith(("MLP", "Intermediate", "BartEncoderLayer"))
        ]
        layers[-1].register_forward_hook(self._check)

    def _check(self, layer, _, output):
        is_due = ranks.rank() == ranks.world_size() - 1 and self._trainer.state.global_step >= self._from_step
        is_limited = not layer.training if self._phase == "evaluation" else torch.is_grad_enabled()
        if is_due and is_limited and self._size(output) > self._rows:
            output.register_hook(
                self._fail
            ) if self._phase == "backward" and output.requires_grad else self._fail()

    def _fail(self, *_):
        self.failures += 1
        raise torch.OutOfMemoryError("CUDA out of memory. (injected)")


def assert_alike(found, expected, tolerance=1e-5):
    """Weights, logs or predictions."""
    assert expected
    torch.testing.assert_close(found, expected, atol=tolerance / 10, rtol=tolerance)
