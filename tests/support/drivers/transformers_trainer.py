import torch
import transformers as hf
from torch.utils.data import DataLoader

from keepstep_transformers import KeepStep
from support import transformers_runs
from support.drivers import Finished

ENGINES = transformers_runs.ENGINES
LACKS = set()


class Trainer(hf.Trainer):
    def get_train_dataloader(self):
        return DataLoader([{"x": x} for x in self.job.batches], None)

    def get_eval_dataloader(self, _):
        return DataLoader([{"x": x} for x in self.job.validation], None)

    def create_optimizer(self, model=None):
        self.optimizer = self.job.optimizer((model or self.model).parameters())
        return self.optimizer

    def training_step(self, model, inputs, num_items_in_batch):
        self.job.before_batch(self.hooks.index)
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(self, model, inputs, num_items_in_batch):
        loss = self.job.loss(model(inputs["x"]), inputs["x"])
        if loss is not None and not self.is_deepspeed_enabled:
            # transformers 5.3 has accelerate divide by the window's length as well. Later ones set this to 1.
            loss = loss * self.accelerator.gradient_accumulation_steps
        # The Trainer divides by the length of this window, which may be a short one.
        return (
            loss if loss is None else loss * (self.current_gradient_accumulation_steps / self.job.accumulate)
        )

    def prediction_step(self, model, inputs, *_, **__):
        with torch.no_grad():
            model(inputs["x"].to(self.args.device))
        return None, None, None


class Hooks(hf.TrainerCallback):
    def __init__(self, job):
        self.job = job
        self.index = 0

    def on_step_end(self, *_, **__):
        self.job.after_batch(self.index)
        self.index += 1

    on_substep_end = on_step_end


def fit(job):
    arguments = transformers_runs.arguments(
        job.engine,
        output_dir=job.save or "out",
        save_strategy="epoch" if job.save else "no",
        eval_strategy="epoch" if job.validation else "no",
        max_steps=-1,
        num_train_epochs=1 + bool(job.resume),
        gradient_accumulation_steps=job.accumulate,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        ddp_find_unused_parameters=False,
        fsdp_config={"transformer_layer_cls_to_wrap": "Block"},
    )
    callbacks = [hooks := Hooks(job), *([] if job.options is None else [KeepStep(**job.options)])]
    trainer = Trainer(job.net, arguments, eval_dataset=job.validation or None, callbacks=callbacks)
    trainer.job = job
    trainer.hooks = hooks
    trainer.train(job.resume and hf.trainer_utils.get_last_checkpoint(job.resume))
    metrics = {f"keepstep/{name}": value for name, value in transformers_runs.metrics(trainer).items()}
    return Finished(transformers_runs.weights(trainer), metrics)
