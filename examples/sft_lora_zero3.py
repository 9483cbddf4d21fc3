"""TRL's SFTTrainer fine-tunes distilgpt2 with LoRA under ZeRO-3, while rank 1 runs out of memory.

torchrun --standalone --nproc-per-node 2 examples/sft_lora_zero3.py --headroom 800

Without --headroom no rank fails, and the adapter in --output comes out the same.
"""

import argparse
import contextlib
from pathlib import Path

import transformers
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import memory_limit
import transformers_on_cpu
from keepstep_transformers import KeepStep

PRETRAINED = "distilbert/distilgpt2"
# With dropout, a split batch would draw other masks, and two runs could not be compared.
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
ZERO = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 1_000_000,
        "stage3_prefetch_bucket_size": 5_000_000,
        "stage3_max_reuse_distance": 0,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}


class ShortOfMemory(transformers.TrainerCallback):
    """Stands for a neighbour that takes most of rank 1's memory after the first step."""

    def __init__(self, megabytes):
        self.megabytes = megabytes
        self.limit = contextlib.ExitStack()

    def on_step_begin(self, args, state, control, **_):
        if self.megabytes and state.global_step == 1 and args.process_index == 1:
            self.limit.enter_context(memory_limit.headroom(self.megabytes, args.device))

    def on_train_end(self, *_, **__):
        self.limit.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--headroom", type=int, help="MB that rank 1 has for a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    parser.add_argument("--output", default="sft_adapter")
    options = parser.parse_args()
    memory_limit.return_large_blocks()
    arguments = SFTConfig(
        options.output,
        deepspeed=ZERO,
        per_device_train_batch_size=8,
        max_length=options.length,
        max_steps=options.steps,
        optim="adamw_torch",
        learning_rate=1e-3,
        adam_epsilon=1e-5,
        logging_steps=1,
        activation_checkpointing=False,
        save_strategy="no",
        report_to=[],
        **transformers_on_cpu.arguments(),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, **NO_DROPOUT)
    words = Path(__file__).with_name("demo_text.txt").read_text().split()
    rows = Dataset.from_dict({"text": [" ".join((words * 2)[n : n + 200]) for n in range(64)]})
    transformers.set_seed(0)
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=rows,
        peft_config=LoraConfig(fan_in_fan_out=True, task_type="CAUSAL_LM"),
        callbacks=[ShortOfMemory(options.headroom), KeepStep()],
    )
    trainer.train()
    trainer.save_model()
