"""The time of a healthy step with keepstep, as a ratio to the same model's steps just before."""

import contextlib
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

from keepstep.loop import Guarded
from support import engines

LAYERS = 12
WARM_UP = 11  # Lockstep watches every parameter in the first ten batches


def step_time(engine, placement):
    device = placement.claim_device()
    dist.init_process_group("nccl" if placement.gpus else "gloo")
    width, tokens, steps, rounds = (512, 1024, 10, 3) if placement.gpus else (32, 16, 3, 1)
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(LAYERS))
    model, optimizer = engines.wrap(engine, nn.Sequential(*layers).to(device), (nn.TransformerEncoderLayer,))
    batch = torch.randn(4, tokens, width, device=device)

    def loss(x):
        return model(x).square().mean()

    def seconds(is_guarded):
        with Guarded(model, optimizer) if is_guarded else contextlib.nullcontext() as guarded:
            marks = []
            for count in (WARM_UP if guarded else 2, steps):
                for _ in range(count):
                    guarded.backward(loss, batch) if guarded else loss(batch).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                torch.get_device_module(device).synchronize()
                marks.append(time.perf_counter())
        return (marks[1] - marks[0]) / steps

    found = [(seconds(False), seconds(True), seconds(False)) for _ in range(rounds)]
    ratio, control = (statistics.median(each[arm] / each[0] for each in found) for arm in (1, 2))
    return f"x{ratio:.3f} of {found[0][0] * 1e3:.0f} ms, and the unguarded control x{control:.3f}"
