"""A small trainer with callbacks, accumulation, validation, a logger and checkpoints, and no keepstep."""

from contextlib import nullcontext

import torch
import torch.distributed as dist


class Callback:
    def setup(self, trainer):
        """The model is wrapped, and no checkpoint is loaded yet. The place to replace `trainer.loop`."""

    def on_load(self, trainer, checkpoint): ...
    def on_batch_start(self, trainer, index): ...
    def on_batch_end(self, trainer, index): ...
    def on_save(self, trainer, checkpoint): ...
    def teardown(self, trainer): ...


class Loop:
    """How batches are drawn and run."""

    def __init__(self, trainer):
        self.trainer = trainer

    def running(self):
        return nullcontext()

    def batches(self, loader):
        return loader

    def train(self, batch, closes_window):
        model = self.trainer.model
        can_wait = hasattr(model, "no_sync") and not self.trainer.is_deepspeed
        with model.no_sync() if can_wait and not closes_window else nullcontext():
            if (loss := self.trainer.forward(batch)) is not None:
                self.trainer.backward(loss)

    def step(self):
        self.trainer.optimizer.step()
        if not self.trainer.is_deepspeed:
            self.trainer.optimizer.zero_grad()

    def after_batch(self): ...

    def validate(self, loader):
        for batch in loader:
            self.trainer.model(batch)


class Trainer:
    def __init__(self, model, optimizer, loss, accumulate=1, callbacks=()):
        self.model = model
        self.optimizer = optimizer
        self.loss = loss
        self.accumulate = accumulate
        self.callbacks = list(callbacks)
        self.is_deepspeed = model is optimizer
        self.loop = Loop(self)
        self.steps = 0
        self.logged = {}

    def call(self, hook, *args):
        for callback in self.callbacks:
            getattr(callback, hook)(self, *args)

    def log(self, metrics):
        self.logged |= metrics

    def forward(self, batch):
        loss = self.loss(self.model(batch), batch)
        return None if loss is None else loss / self.accumulate

    def backward(self, loss):
        self.model.backward(loss) if self.is_deepspeed else loss.backward()

    def fit(self, batches, validation=(), resume=None, save=None):
        try:
            self.call("setup")
            if resume:
                self.load(resume)
            with self.loop.running():
                self.train(batches)
                if validation:
                    self.model.eval()
                    with torch.no_grad():
                        self.loop.validate(validation)
                if save:
                    self.save(save)
        finally:
            self.call("teardown")

    def train(self, batches):
        self.model.train()
        for index, (batch, is_last) in enumerate(_with_last(self.loop.batches(batches))):
            closes_window = is_last or (index + 1) % self.accumulate == 0
            self.call("on_batch_start", index)
            if self.is_deepspeed:
                self.model.set_gradient_accumulation_boundary(closes_window)
            self.loop.train(batch, closes_window)
            if closes_window:
                self.loop.step()
                self.steps += 1
            self.call("on_batch_end", index)
            self.loop.after_batch()

    def save(self, path):
        """Each rank writes a file of its own."""
        checkpoint = {"steps": self.steps}
        self.call("on_save", checkpoint)
        if self.is_deepspeed:
            self.model.save_checkpoint(f"{path}.engine")
        else:
            checkpoint |= {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(checkpoint, f"{path}.{dist.get_rank()}")

    def load(self, path):
        checkpoint = torch.load(f"{path}.{dist.get_rank()}", weights_only=False)
        self.steps = checkpoint["steps"]
        self.call("on_load", checkpoint)
        if self.is_deepspeed:
            self.model.load_checkpoint(f"{path}.engine")
        else:
            self.model.load_state_dict(checkpoint["model"])
            self.optimizer.load_state_dict(checkpoint["optimizer"])


def _with_last(items):
    """Pairs each item with whether it is the last, by reading one ahead."""
    items = iter(items)
    end = object()
    item = next(items, end)
    while item is not end:
        following = next(items, end)
        yield item, following is end
        item = following
