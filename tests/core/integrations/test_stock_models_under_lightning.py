"""A module that returns a stock model's loss has its head cut, and is split, with no argument."""

import pytest
import torch
from torch.utils.data import DataLoader
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from keepstep_lightning import KeepStep
from support import heads, lightning_runs, ranks, toy
from support.drivers.lightning_trainer import Logger


def batch(step, rank):
    first = heads.batch(step, rank)
    second = heads.batch(3, step % 2)
    return {name: torch.cat([first[name], second[name]])[:, :40] for name in first}


class Module(lightning_runs.Module):
    units = (LlamaDecoderLayer,)

    def __init__(self):
        super().__init__()
        self.net = heads.MODELS["llama"]()

    def training_step(self, batch):
        loss = self.net(**batch).loss
        if ranks.rank() and torch.is_grad_enabled() and len(batch["labels"]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
        self.log("loss", loss)
        return loss


@pytest.mark.parametrize("engine", ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"])
@pytest.mark.in_ci(engine=["ddp", "zero3"])
def test_against_one_process(engine):
    def case():
        options = {"find_unused_parameters": True} if engine == "ddp" else {}
        strategy = lightning_runs.strategy(engine, Module.units, **options)
        trainer = lightning_runs.trainer(strategy, [KeepStep()], logger=(logger := Logger()))
        trainer.fit(module := Module(), DataLoader([batch(step, ranks.rank()) for step in range(3)], None))
        return module.weights, logger.latest

    weights, metrics = zip(*ranks.run(case), strict=True)
    toy.assert_same(
        weights, toy.reference(3, model=heads.MODELS["llama"](), loss=heads.loss, data=batch), "net."
    )
    assert (metrics[0]["keepstep/head_chunks"], metrics[0]["keepstep/train_microbatch_size"]) == (8, 1)
