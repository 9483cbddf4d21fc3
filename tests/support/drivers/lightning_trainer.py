from lightning.pytorch.loggers.logger import DummyLogger
from torch.utils.data import DataLoader

from keepstep_lightning import KeepStep
from support import lightning_runs
from support.drivers import Finished

ENGINES = ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"]
LACKS = set()


class Logger(DummyLogger):
    def __init__(self):
        super().__init__()
        self.latest = {}

    def log_metrics(self, metrics, step=None):
        self.latest |= {name: value for name, value in metrics.items() if name.startswith("keepstep/")}


class Module(lightning_runs.Module):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.net = job.net

    def on_train_batch_start(self, batch, index):
        self.job.before_batch(index)

    def training_step(self, x):
        loss = self.job.loss(self(x), x)
        # Lightning and DeepSpeed both divide by the window's length.
        return loss * self.job.accumulate if loss is not None and "zero" in self.job.engine else loss

    def on_train_batch_end(self, outputs, batch, index):
        self.job.after_batch(index)

    def validation_step(self, x):
        self(x)

    def configure_optimizers(self):
        return self.job.optimizer(self.parameters())


def fit(job):
    lightning_runs.let_fsdp1_save_on_cpu()
    callbacks = [] if job.options is None else [KeepStep(**job.options)]
    options = {"max_epochs": 1 + bool(job.resume), "accumulate_grad_batches": job.accumulate}
    trainer = lightning_runs.trainer(job.engine, callbacks, logger=(logger := Logger()), **options)
    validation = DataLoader(job.validation, None) if job.validation else None
    trainer.fit(module := Module(job), DataLoader(job.batches, None), validation, ckpt_path=job.resume)
    if job.save:
        trainer.save_checkpoint(job.save)
    return Finished({name.removeprefix("net."): w for name, w in module.weights.items()}, logger.latest)
