"""Composer's HuggingFaceModel with FSDP runs out of memory on one rank, goes on, and is then resumed.

python examples/composer_resume.py   (in the `composer` environment)
"""

import contextlib
import tempfile

import torch
from composer import Callback, Trainer
from composer.models import HuggingFaceModel
from composer.utils import dist
from transformers import BertConfig, BertForSequenceClassification

from composer_on_cpu import allow_cpu
from keepstep_composer import KeepStep
from launch import ON_GPUS, launch
from memory_limit import headroom

DEVICE = "gpu" if ON_GPUS else "cpu"


class Squeeze(Callback):
    """Leaves rank 1 little memory for its second batch."""

    def __init__(self):
        self.limit = contextlib.ExitStack()

    def batch_start(self, state, logger):
        if int(state.timestamp.batch) == 1 and dist.get_global_rank() == 1:
            device = "cpu"
            if ON_GPUS:
                device = f"cuda:{dist.get_local_rank()}"
            self.limit.enter_context(headroom(110, device))

    def after_train_batch(self, state, logger):
        self.limit.close()


def fit(folder, batches):
    if not ON_GPUS:
        allow_cpu()
    dist.initialize_dist(DEVICE, 300)
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=64, hidden_size=64, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=2
    )
    model = HuggingFaceModel(BertForSequenceClassification(config))
    rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(64, (512, 128))]
    trainer = Trainer(
        model=model,
        optimizers=torch.optim.AdamW(model.parameters(), 1e-3),
        train_dataloader=torch.utils.data.DataLoader(rows, 64, sampler=dist.get_sampler(rows)),
        max_duration=f"{batches}ba",
        device=DEVICE,
        precision="fp32",
        parallelism_config={"fsdp": {"state_dict_type": "sharded"}},
        device_train_microbatch_size="auto",
        callbacks=[Squeeze(), KeepStep()],
        run_name="example",
        save_folder=folder,
        save_interval="2ba",
        autoresume=True,
        progress_bar=False,
    )
    before = trainer.state.device_train_microbatch_size
    trainer.fit()
    after = trainer.state.device_train_microbatch_size
    return f"microbatch size {before} at the start, {after} at batch {batches}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for batches in (2, 4):
            endings = launch(fit, folder, batches)
            for rank, ending in enumerate(endings):
                print(f"rank {rank}: {ending.result}")
            if not all(ending.finished for ending in endings):
                raise SystemExit(1)
