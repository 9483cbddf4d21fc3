import torch
from composer import Callback, Evaluator
from composer.loggers import InMemoryLogger

from keepstep_composer import KeepStep
from support import composer_runs, toy
from support.drivers import Finished

ENGINES = ["ddp", "fsdp1", "fsdp2"]
LACKS = {"windows"}


class Model(composer_runs.Model):
    def __init__(self, job):
        super().__init__()
        self.job = job
        self.net = job.net

    def loss(self, outputs, x):
        return self.job.loss(outputs, x)


class Hooks(Callback):
    def batch_start(self, state, logger):
        self.job.before_batch(int(state.timestamp.batch_in_epoch))

    def batch_end(self, state, logger):
        self.job.after_batch(int(state.timestamp.batch_in_epoch) - 1)


def loader(batches):
    return composer_runs.local_loader(torch.cat([*batches] or [torch.empty(0, toy.WIDTH)]))


def fit(job):
    model = Model(job)
    logger = InMemoryLogger()
    hooks = Hooks()
    hooks.job = job
    options = {"train_dataloader": loader(job.batches), "optimizers": job.optimizer(model.parameters())}
    options |= {"max_duration": f"{1 + bool(job.resume)}ep", "load_path": job.resume and f"{job.resume}/last"}
    options["device_train_microbatch_size"] = toy.BATCH  # With 'auto', a split comes before other remedies.
    if job.save:
        options |= {"save_folder": job.save, "save_filename": "last", "save_latest_filename": None}
    if job.validation:
        options["eval_dataloader"] = Evaluator(label="val", dataloader=loader(job.validation))
    callbacks = [hooks] if job.options is None else [hooks, KeepStep(**job.options)]
    trainer = composer_runs.trainer(job.engine, callbacks, model, loggers=logger, **options)
    try:
        trainer.fit()
    finally:
        for callback in callbacks:  # the Trainer's own `close` would wait for the other ranks
            callback.close(trainer.state, trainer.logger)
    weights = {name.removeprefix("net."): weight for name, weight in composer_runs.weights(trainer).items()}
    return Finished(
        weights, {k: v for k, v in logger.most_recent_values.items() if k.startswith("keepstep/")}
    )
