"""A case under the transformers Trainer."""

import transformers as hf

import cases
from keepstep_transformers import KeepStep
from support import toy, transformers_runs


class Trainer(hf.Trainer):
    def get_train_dataloader(self):
        return toy.loader(cases.STEPS)

    def get_batch_samples(self, batches, count, device):
        return [{"x": next(batches)}], None

    def create_optimizer(self, model=None):
        self.optimizer = toy.sgd((model or self.model).parameters())
        return self.optimizer

    def compute_loss(self, model, inputs, **_):
        return toy.error(model(inputs["x"]), inputs["x"])


def transformers_loop(net, engine, placement, device):
    class AfterStep(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            net.after_step(device)

    options = {"max_steps": cases.STEPS, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {
        "ddp_find_unused_parameters": False,
        "fsdp_config": {"transformer_layer_cls_to_wrap": "Block"},
    }
    trainer = Trainer(
        net, transformers_runs.arguments(engine, **options), callbacks=[AfterStep(), KeepStep()]
    )
    trainer.train()
    return transformers_runs.weights(trainer)
