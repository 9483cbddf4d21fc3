"""torch.compile makes the same graphs, and the same weights, with and without keepstep."""

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from keepstep_lightning import KeepStep
from support import engines, lightning_runs, ranks, toy


class Job(lightning_runs.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.graphs = 0
        sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        self.net = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)
        )
        if how == "whole":
            self.net = torch.compile(self.net, backend=self.count, fullgraph=True)
        elif how == "function":
            self.loss = torch.compile(self.loss, backend=self.count, fullgraph=True)

    def configure_model(self):
        if self.how == "blocks" and self.net.model.layers[0]._compiled_call_impl is None:
            for layer in self.net.model.layers:
                layer.compile(backend=self.count)
            if self._device_mesh is not None:
                engines.shard(self.net, (LlamaDecoderLayer,), self.device_mesh["data_parallel"])

    def count(self, graph, _):
        self.graphs += 1
        return graph

    def loss(self, ids):
        return self.net(input_ids=ids, labels=ids).loss

    def training_step(self, ids):
        return self.loss(ids)

    validation_step = training_step


@pytest.mark.parametrize(("how", "engine"), [("whole", "ddp"), ("function", "ddp"), ("blocks", "fsdp2")])
@pytest.mark.in_ci(how=["blocks"])
def test_a_compiled_transformers_model(how, engine):
    def case(callbacks):
        torch.manual_seed(0)
        job = Job(how)
        trainer = lightning_runs.trainer(engine, callbacks, max_epochs=2, num_sanity_val_steps=1)
        ids = torch.randint(32, (12, 8), generator=torch.Generator().manual_seed(ranks.rank()))
        loader = torch.utils.data.DataLoader(ids, 2)
        trainer.fit(job, loader, loader)
        return job.weights, (job.graphs, dict(counters["graph_break"]))

    bare = ranks.run(lambda: case([]))[0]
    guarded = ranks.run(lambda: case([KeepStep()]))[0]
    assert guarded[1] == bare[1] and bare[1][0] >= 2
    toy.assert_same([guarded[0]], bare[0], tolerance=0)
