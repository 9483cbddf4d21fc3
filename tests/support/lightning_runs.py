"""Real Lightning Trainers for each engine."""

import contextlib

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import _flat_param

from on_cpu import DeepSpeedOnCPU, FSDPOnCPU
from support import devices, engines, toy
from support.ranks import world_size

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {
    "enable_model_summary": False,
    "accelerator": devices.TYPE,
    "max_epochs": 1,
    "num_sanity_val_steps": 0,
}


class Module(lightning.LightningModule):
    units = (toy.Block,)

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault or toy.Fault()
        self.net = toy.Net(self.fault)

    def configure_model(self):
        if self._device_mesh is not None and not hasattr(self.net, "unshard"):
            engines.shard(self.net, self.units, self.device_mesh["data_parallel"])

    def forward(self, x):
        return self.net(x)

    def on_train_batch_start(self, batch, index):
        self.fault.now = index

    def training_step(self, x):
        return toy.error(self(x), x)

    def configure_optimizers(self):
        return toy.sgd(self.parameters())

    def on_train_end(self):
        self.weights = engines.full_weights(self.trainer.strategy.model)


def strategy(engine, units=(toy.Block,), **options):
    if engine.startswith("zero"):
        config = options.pop("config", None) or engines.zero_config(int(engine[-1]))
        if devices.IS_SIMULATED:
            return DeepSpeedStrategy(config=config, **options)
        return DeepSpeedOnCPU(world_size(), config=config, **options)
    if engine == "fsdp1":
        if devices.IS_SIMULATED:
            return FSDPStrategy(auto_wrap_policy=set(units), **options)
        return FSDPOnCPU(auto_wrap_policy=set(units), **options)
    if engine == "fsdp2":
        return ModelParallelStrategy(data_parallel_size=world_size(), tensor_parallel_size=1, **options)
    return DDPStrategy(**options) if engine == "ddp" else "auto"


def trainer(engine="single", callbacks=(), **options):
    options = QUIET | {"use_distributed_sampler": False} | options
    return lightning.Trainer(
        devices=world_size(),
        strategy=strategy(engine) if isinstance(engine, str) else engine,
        plugins=[options.pop("environment", LightningEnvironment()), *options.pop("plugins", [])],
        callbacks=list(callbacks),
        **options,
    )


def fit(module, engine="single", callbacks=(), steps=4, **options):
    torch.manual_seed(0)
    trainer(engine, callbacks, **options).fit(module, toy.loader(steps))
    return module.weights


def let_fsdp1_save_on_cpu():
    """Moving weights "to the CPU" would free their only copy. Call it only in a forked rank."""
    if not devices.IS_SIMULATED:
        _flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
