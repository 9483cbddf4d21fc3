import contextlib

import torch

from keepstep.loop import Guarded
from support import devices, engines
from support.drivers import Finished

ENGINES = ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"]
LACKS = {"uneven_data", "metrics", "checkpoints"}


class Unguarded:
    def __init__(self, model, optimizer):
        self.model = model
        self.optimizer = optimizer

    def backward(self, compute_loss, batch, accumulate):
        loss = compute_loss(batch)
        self.model.backward(loss) if self.model is self.optimizer else loss.backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def evaluate(self, compute, batch):
        with torch.no_grad():
            return compute(batch)


def fit(job):
    model, optimizer = engines.wrap(job.engine, job.net, optimizer=job.optimizer, accumulate=job.accumulate)
    is_deepspeed = model is optimizer  # which divides the loss, and counts the batches, itself

    def loss(x):
        value = job.loss(model(x), x)
        return value if value is None or is_deepspeed else value / job.accumulate

    unguarded = contextlib.nullcontext(Unguarded(model, optimizer))
    with unguarded if job.options is None else Guarded(model, optimizer, **job.options) as guarded:
        for index, on_host in enumerate(job.batches):
            batch = on_host.to(devices.own())
            job.before_batch(index)
            accumulate = (index + 1) % job.accumulate > 0
            guarded.backward(loss, batch, accumulate=accumulate)
            if is_deepspeed or not accumulate:
                guarded.step()
            job.after_batch(index)
        for batch in job.validation:
            model.eval()
            guarded.evaluate(model, batch.to(devices.own()))
    return Finished(engines.full_weights(model), {})
