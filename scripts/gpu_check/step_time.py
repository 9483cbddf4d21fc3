"""The time of a healthy step with keepstep, as a ratio to the same model's steps just before."""

import statistics
import time
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import TransformerEncoderLayer as Layer

import wrapping
from keepstep.loop import Guarded

LAYERS = 12
ZERO_BUCKET_SIZE = 5_000_000
WARM_UP = 2
GUARDED_WARM_UP = 11  # Lockstep watches every parameter in the first ten batches.


class Size(NamedTuple):
    width: int
    tokens: int
    steps: int
    rounds: int


ON_A_GPU = Size(width=512, tokens=1024, steps=10, rounds=3)
ON_THE_HOST = Size(width=32, tokens=16, steps=3, rounds=1)


def step_time(engine, placement):
    device = placement.claim_device()
    size = ON_THE_HOST
    if placement.gpus and not placement.is_simulated:
        size = ON_A_GPU
    torch.manual_seed(0)
    layers = [Layer(size.width, 8, 4 * size.width, batch_first=True) for _ in range(LAYERS)]
    make_optimizer = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    model, optimizer = wrapping.wrap(
        engine, nn.Sequential(*layers), Layer, device, make_optimizer, bucket_size=ZERO_BUCKET_SIZE
    )
    batch = torch.randn(4, size.tokens, size.width, device=device)

    def loss(x):
        return model(x).square().mean()

    def seconds_a_step(backward, steps):
        start = time.perf_counter()
        for _ in range(steps):
            backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / steps

    def bare_backward():
        if engine in wrapping.ZERO_STAGES:
            model.backward(loss(batch))
        else:
            loss(batch).backward()

    def time_bare():
        seconds_a_step(bare_backward, WARM_UP)
        return seconds_a_step(bare_backward, size.steps)

    def time_guarded():
        with Guarded(model, optimizer) as guarded:
            seconds_a_step(lambda: guarded.backward(loss, batch), GUARDED_WARM_UP)
            return seconds_a_step(lambda: guarded.backward(loss, batch), size.steps)

    rounds = [(time_bare(), time_guarded(), time_bare()) for _ in range(size.rounds)]
    ratio = statistics.median(guarded / before for before, guarded, _ in rounds)
    control = statistics.median(after / before for before, _, after in rounds)
    return f"x{ratio:.3f} of {rounds[0][0] * 1e3:.0f} ms, and the unguarded control x{control:.3f}"
