"""Composer's real Trainer, with its FSDP and 'auto' microbatching, on CPU ranks."""

import torch
from composer import Callback, Trainer
from composer.models import ComposerModel
from composer.utils import collect_env, dist
from composer.utils.parallelism import FSDP2Config, ParallelismConfig

import composer_on_cpu
from support import engines, toy
from support.ranks import rank, world_size

collect_env.get_composer_env_dict()  # slow and cached: pay for it before forking

CHECKPOINTS = {
    "full": {},
    "rank0_only": {"load_monolith_rank0_only": True, "sync_module_states": True},
    "sharded": {"state_dict_type": "sharded"},
}


def allow_cpu():
    """Call it only in a forked rank."""
    composer_on_cpu.allow_cpu()
    if world_size() > 1:
        dist.initialize_dist("cpu", 120)


class Model(ComposerModel):
    def __init__(self, fault=None, children=1):
        super().__init__()
        self.fault = fault or toy.Fault()
        self.net = toy.Net(self.fault)
        self.second = toy.Net(seed=1) if children == 2 else None

    def forward(self, x):
        return self.net(x) if self.second is None else self.second(self.net(x))

    def loss(self, outputs, x):
        self.fault.visit("loss")
        return toy.error(outputs, x)

    def eval_forward(self, x, outputs=None):
        return self(x) if outputs is None else outputs


class Clock(Callback):
    def __init__(self, fault):
        self.fault = fault

    def run_event(self, event, state, logger):
        self.fault.now = int(state.timestamp.batch)


def loader(steps=16):
    rows = torch.stack([torch.cat([toy.batch(s, r) for s in range(steps)]) for r in range(world_size())], 1)
    data = rows.flatten(0, 1)
    sampler = torch.utils.data.DistributedSampler(data, world_size(), rank(), shuffle=False)
    return torch.utils.data.DataLoader(data, batch_size=toy.BATCH, sampler=sampler)


def trainer(engine="fsdp1", callbacks=(), model=None, steps=8, fsdp=None, **options):
    allow_cpu()
    model = model or Model()
    parallelism = {"fsdp1": {"fsdp": dict(fsdp or {})}, "fsdp2": ParallelismConfig(fsdp2=FSDP2Config())}
    defaults = {
        "train_dataloader": loader(),
        "max_duration": f"{steps}ba",
        "device_train_microbatch_size": toy.BATCH if engine == "fsdp2" else "auto",
        "parallelism_config": parallelism.get(engine),
        "optimizers": toy.sgd(model.parameters()),
        "callbacks": [Clock(model.fault), *callbacks],
    }
    fixed = {"device": "cpu", "precision": "fp32", "seed": 1, "run_name": "test", "progress_bar": False}
    return Trainer(model=model, **(defaults | fixed | options))


def weights(trainer):
    return engines.full_weights(trainer.state.model)


def reference(steps=8, children=1, world=2):
    return toy.reference(steps, world, Model(children=children))


def local_loader(data, size=toy.BATCH):
    """For rows that are this rank's alone. Composer insists on a DistributedSampler."""
    sampler = torch.utils.data.DistributedSampler(data, 1, 0, shuffle=False)
    return torch.utils.data.DataLoader(data, batch_size=size, sampler=sampler)
