"""The stock sentence-transformers trainer, with LoRA on all-MiniLM-L6-v2, under DDP.

torchrun --standalone --nproc-per-node 2 examples/sentence_lora.py

Without the callback, the loss that holds the model ends it with a RecursionError.
"""

import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

from keepstep_transformers import KeepStep

PAIRS = {
    "first": ["The job hangs.", "Memory ran out.", "The loss falls.", "A rank died."],
    "second": ["Training is stuck.", "It is raining.", "The model is learning.", "Lunch is ready."],
    "score": [1.0, 0.0, 1.0, 0.0],
}

if __name__ == "__main__":
    on_cpu = torch.cuda.device_count() < 2
    base = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model = get_peft_model(base, LoraConfig(target_modules=["query", "value"]))
    with tempfile.TemporaryDirectory() as folder:
        arguments = SentenceTransformerTrainingArguments(
            folder,
            use_cpu=on_cpu,
            ddp_backend="gloo" if on_cpu else None,
            per_device_train_batch_size=2,
            max_steps=6,
            learning_rate=2e-3,
            logging_steps=2,
            save_strategy="no",
            report_to=[],
        )
        rows = Dataset.from_dict(PAIRS)
        loss = CosineSimilarityLoss(model)
        trainer = SentenceTransformerTrainer(model, arguments, rows, loss=loss, callbacks=[KeepStep()])
        trainer.train()
