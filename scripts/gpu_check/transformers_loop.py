"""A case under the transformers Trainer."""

import torch
import transformers as hf

import transformers_on_cpu
import wrapping
from cases import STEPS, STEPS_BEFORE_SAVING
from faulty_net import error, loader, make_optimizer
from keepstep_transformers import KeepStep
from keepstep_transformers._upstream import require_names

# A release that keepstep refuses is then skipped with that reason, where every case would have failed.
require_names()


class Trainer(hf.Trainer):
    def get_train_dataloader(self):
        return loader()

    def create_optimizer(self, model=None):
        if model is None:
            model = self.model
        self.optimizer = make_optimizer(self.case, model.parameters())
        return self.optimizer

    def compute_loss(self, model, inputs, **_):
        return error(model(inputs["x"]), inputs["x"])


class AroundStep(hf.TrainerCallback):
    def __init__(self, net, device):
        self.net = net
        self.device = device

    def on_step_begin(self, *_, **__):
        self.net.before_step(self.device)

    def on_step_end(self, *_, **__):
        self.net.after_step(self.device)


def arguments(case, engine, placement):
    options = transformers_on_cpu.arguments() | {
        "output_dir": "out",
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "max_steps": STEPS,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "ddp_find_unused_parameters": False,
        "bf16": case.dtype is torch.bfloat16,
        "fp16": case.dtype is torch.float16,
    }
    if case.resumes:
        options |= {"save_strategy": "steps", "save_steps": STEPS_BEFORE_SAVING}
    if engine in wrapping.ZERO_STAGES:
        options["deepspeed"] = wrapping.zero_config(engine)
    elif engine != "ddp":
        if not placement.gpus:
            transformers_on_cpu.allow_fsdp()
        options["fsdp"] = True
        options["fsdp_config"] = {
            "version": int(engine[-1]),
            "sync_module_states": False,
            "transformer_layer_cls_to_wrap": "Block",
        }
    return hf.TrainingArguments(**options)


def fit(net, engine, placement, device, is_resumed):
    callbacks = [AroundStep(net, device), KeepStep(**net.case.keepstep_options())]
    trainer = Trainer(net, arguments(net.case, engine, placement), callbacks=callbacks)
    trainer.case = net.case
    if is_resumed:
        trainer.train(f"out/checkpoint-{STEPS_BEFORE_SAVING}")
    else:
        trainer.train()
    return wrapping.full_weights(trainer.model_wrapped)
