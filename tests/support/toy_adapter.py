"""keepstep's adapter for the toy trainer, as docs/maintainers/extending.md describes one."""

import torch.distributed as dist

from keepstep._config import KeepStepOptions
from keepstep._session import (
    NO_BATCH,
    Event,
    Host,
    HostSpec,
    LoopSpec,
    Result,
    Session,
    Step,
    StepSpec,
    unwrapped,
)
from support.toy_trainer import Callback, Loop


class ToyHost(Host):
    def __init__(self, trainer):
        super().__init__(unwrapped(trainer.model), HostSpec(dist.get_world_size(), accepts_no_loss=True))
        self.trainer = trainer

    def wrapped(self):
        return self.trainer.model

    def optimizers(self):
        return [self.trainer.optimizer]

    def device(self):
        return next(self.trainer.model.parameters()).device

    def step_count(self):
        return self.trainer.steps

    def log_metrics(self, metrics):
        self.trainer.log(metrics)


class ToyStep(Step):
    def __init__(self, batch, spec, loop):
        super().__init__(batch, spec)
        self.trainer = loop.trainer
        self.session = loop.session

    def run(self, microbatch, backward):
        has_batch = microbatch.batch is not NO_BATCH
        if not self.is_training:
            return Result(outputs=self.trainer.model(microbatch.batch) if has_batch else None)
        self.session.emit(Event.BEFORE_FORWARD)
        loss = self.trainer.forward(microbatch.batch) if has_batch else None
        if backward:
            backward(loss, self.trainer.backward)
        self.session.emit(Event.AFTER_BACKWARD)
        return Result(loss)

    def reaches(self):
        return [self.trainer.forward, self.trainer.backward]


class GuardedLoop(Loop):
    def __init__(self, trainer, session):
        super().__init__(trainer)
        self.session = session

    def running(self):
        return self.session.loop(LoopSpec(is_training=True, acts_after_backward=False))

    def batches(self, loader):
        return self.session.epoch(loader)

    def train(self, batch, closes_window):
        self.session.train(ToyStep(batch, StepSpec(closes_window, skips_sync=not closes_window), self))

    def step(self):
        with self.session.update(clears_gradients=True) as update:
            if update.is_allowed():
                super().step()

    def after_batch(self):
        self.session.emit(Event.BATCH_ENDED, Event.LOGGING, Event.BETWEEN_STEPS)

    def validate(self, loader):
        for batch in self.session.epoch(loader, is_training=False):
            self.session.evaluate(ToyStep(batch, StepSpec(), self))


class KeepStep(KeepStepOptions, Callback):
    session = None

    def setup(self, trainer):
        self.session = Session(ToyHost(trainer), trainer.callbacks)
        self.session.emit(Event.MODEL_READY, Event.ENGINE_READY)
        trainer.loop = GuardedLoop(trainer, self.session)

    def on_load(self, trainer, checkpoint):
        self.session.load_state_dict(checkpoint.get("keepstep", {}))

    def on_save(self, trainer, checkpoint):
        self.session.emit(Event.BEFORE_SAVING)
        checkpoint["keepstep"] = self.session.state_dict()

    def teardown(self, trainer):
        if self.session:
            self.session.close()
