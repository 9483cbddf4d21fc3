"""A case under Lightning's Trainer."""

import contextlib

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import _flat_param

import wrapping
from cases import STEPS_BEFORE_SAVING
from faulty_net import Block, error, loader, make_optimizer
from keepstep_lightning import KeepStep
from on_cpu import DeepSpeedOnCPU, FSDPOnCPU

PRECISIONS = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.weights = None

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            wrapping.shard(self.net, Block, self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return make_optimizer(self.net.case, self.parameters())

    def on_train_batch_start(self, *_):
        self.net.before_step(self.device)

    def training_step(self, batch):
        return error(self.net(batch["x"]), batch["x"])

    def on_train_batch_end(self, *_):
        self.net.after_step(self.device)

    def on_train_end(self):
        self.weights = wrapping.full_weights(self.trainer.strategy.model)


def strategy(engine, placement):
    if engine == "ddp":
        return DDPStrategy()
    if engine == "fsdp2":
        return ModelParallelStrategy(data_parallel_size=placement.world, tensor_parallel_size=1)
    if engine in wrapping.ZERO_STAGES:
        if placement.gpus:
            return DeepSpeedStrategy(config=wrapping.zero_config(engine))
        return DeepSpeedOnCPU(placement.world, config=wrapping.zero_config(engine))
    if placement.gpus:
        return FSDPStrategy(auto_wrap_policy={Block})
    # In a save, moving weights "to the CPU" would free their only copy.
    _flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()
    return FSDPOnCPU(auto_wrap_policy={Block})


def fit(net, engine, placement, device, is_resumed):
    nodes = 1
    if placement.shares_a_gpu:
        nodes = placement.world
    callbacks = [KeepStep(**net.case.keepstep_options())]
    if net.case.resumes:
        callbacks.append(ModelCheckpoint(".", "saved", every_n_train_steps=STEPS_BEFORE_SAVING))
    checkpoint = None
    if is_resumed:
        checkpoint = "saved.ckpt"

    module = Module(net)
    trainer = lightning.Trainer(
        accelerator=device.type,
        strategy=strategy(engine, placement),
        devices=placement.world // nodes,
        num_nodes=nodes,
        precision=PRECISIONS[net.case.dtype],
        plugins=[LightningEnvironment()],
        callbacks=callbacks,
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=net.case.resumes,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, loader(), ckpt_path=checkpoint)
    return module.weights
