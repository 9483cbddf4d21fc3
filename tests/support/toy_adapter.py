"""keepstep's adapter for the toy trainer, as docs/extending.md describes one."""

from contextlib import contextmanager

import torch.distributed as dist

from keepstep._config import KeepStepOptions
from keepstep._session import Guard, Host, Session, Step, unwrapped
from support.toy_trainer import Callback, Loop


class ToyHost(Host):
    accepts_no_loss = True

    def __init__(self, trainer):
        super().__init__(unwrapped(trainer.model), dist.get_world_size())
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

    def acts_after_backward(self):
        return False


class TrainingStep(Step):
    def __init__(self, batch, trainer, session, closes_window):
        super().__init__(batch)
        self.trainer, self.session = trainer, session
        self.closes_window, self.skips_sync = closes_window, not closes_window

    def forward(self, batch):
        return self.trainer.forward(batch), None

    def backward(self, loss):
        self.trainer.backward(loss)

    def reaches(self):
        return [self.trainer.forward, self.trainer.backward]

    @contextmanager
    def around_pass(self):
        self.session.notify(Guard.before_forward)
        yield []
        self.session.notify(Guard.after_backward)


class ValidationStep(Step):
    def __init__(self, batch, model):
        super().__init__(batch)
        self.model = model

    def forward(self, batch):
        return None, self.model(batch)


class GuardedLoop(Loop):
    def __init__(self, trainer, session):
        super().__init__(trainer)
        self.session = session

    def running(self):
        return self.session.start(is_training=True)

    def batches(self, loader):
        return self.session.batches(loader)

    def train(self, batch, closes_window):
        self.session.train(TrainingStep(batch, self.trainer, self.session, closes_window))

    def step(self):
        if self.session.has_gradient:
            with self.session.optimizer_step(clears_gradients=True):
                super().step()
        else:
            self.session.skip_step()

    def after_batch(self):
        self.session.notify(Guard.batch_ended)
        self.session.log_metrics()
        self.session.deliver_signals()

    def validate(self, loader):
        self.session.evaluation_started(len(loader))
        for batch in self.session.batches(loader):
            self.session.evaluate(ValidationStep(batch, self.trainer.model))


class KeepStep(KeepStepOptions, Callback):
    session = None

    def setup(self, trainer):
        self.session = Session(ToyHost(trainer), trainer.callbacks)
        self.session.notify(Guard.model_ready)
        self.session.notify(Guard.engine_ready)
        trainer.loop = GuardedLoop(trainer, self.session)

    def on_load(self, trainer, checkpoint):
        self.session.load(checkpoint)

    def on_save(self, trainer, checkpoint):
        self.session.save(checkpoint)

    def teardown(self, trainer):
        if self.session:
            self.session.close()
