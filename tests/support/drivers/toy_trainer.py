"""The toy trainer, whose adapter shows that docs/maintainers/extending.md is enough to write one."""

from support import devices, engines
from support.drivers import Finished
from support.toy_adapter import KeepStep
from support.toy_trainer import Callback, Trainer

ENGINES = ("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3")
LACKS = set()


class Hooks(Callback):
    def __init__(self, job):
        self.job = job

    def on_batch_start(self, trainer, index):
        self.job.before_batch(index)

    def on_batch_end(self, trainer, index):
        self.job.after_batch(index)


def fit(job):
    model, optimizer = engines.wrap(job.engine, job.net, optimizer=job.optimizer)
    callbacks = [Hooks(job)] + ([] if job.options is None else [KeepStep(**job.options)])
    trainer = Trainer(model, optimizer, job.loss, job.accumulate, callbacks)
    batches = [batch.to(devices.own()) for batch in job.batches]
    validation = [batch.to(devices.own()) for batch in job.validation]
    trainer.fit(batches, validation, job.resume, job.save)
    return Finished(engines.full_weights(model), trainer.logged)
