"""State that a step keeps outside the model, and failures that come from a real allocator.

Each kind has `update(value)`, which the step calls, and `read()`, which only the loop does.
"""

import random
from collections import Counter, UserString, deque
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from keepstep.loop import Guarded
from support import toy

STEPS = 8
COUNT = 0


def allocate_too_much(_=None):
    torch.empty(2**60, dtype=torch.uint8, device="cpu")


@dataclass
class Shortage(toy.Fault):
    """A `toy.Fault` that asks the allocator for too much. What only its failures change is not put back."""

    def visit(self, place, block=None):
        is_due = False
        try:
            super().visit(place, block)
        except torch.OutOfMemoryError:
            is_due = True
        if is_due:
            allocate_too_much()


class GlobalCount:
    def __init__(self):
        global COUNT
        COUNT = 0

    def update(self, value):
        global COUNT
        COUNT += 1

    def read(self):
        return COUNT


class ClassCount:
    count = 0

    def __init__(self):
        ClassCount.count = 0

    def update(self, value):
        ClassCount.count += 1

    def read(self):
        return ClassCount.count


def average_in_a_closure():
    average = 0.0

    def update(value):
        nonlocal average
        average = 0.5 * average + value.mean().item()

    return SimpleNamespace(update=update, read=lambda: average)


class Ring:
    """A memory bank and its pointer."""

    def __init__(self):
        self.bank = torch.zeros(16)
        self.pointer = 0

    def update(self, value):
        self.bank[self.pointer % 16] = value.mean()
        self.pointer += 1

    def read(self):
        return float(self.bank.cpu() @ torch.arange(16.0, device="cpu")) + self.pointer


class History:
    """As a loss-aware sampler of timesteps keeps it."""

    def __init__(self):
        self.losses = np.zeros(4)

    def update(self, value):
        self.losses[:-1] = self.losses[1:]
        self.losses[-1] = value.mean().item()

    def read(self):
        return float(self.losses @ np.arange(1, 5))


class Queue:
    def __init__(self):
        self.features = deque(maxlen=3)

    def update(self, value):
        self.features.append(value.mean(0))

    def read(self):
        return sum(float(each.sum()) for each in self.features)


class Log:
    def __init__(self):
        self.entries = {"losses": [], "sizes": Counter()}

    def update(self, value):
        self.entries["losses"].append(value.mean().item())
        self.entries["sizes"][value.shape[-1]] += 1

    def read(self):
        return sum(self.entries["losses"]) + sum(self.entries["sizes"].values())


class Lazy:
    """Its attribute is made by the first step."""

    def update(self, value):
        self.center = 0.5 * getattr(self, "center", 0) + value.mean(0)

    def read(self):
        return float(getattr(self, "center", torch.zeros(1)).sum())


class Rebuilt:
    """The step replaces the object that holds the count."""

    def __init__(self):
        self.state = SimpleNamespace(count=0)

    def update(self, value):
        self.state = SimpleNamespace(count=self.state.count + 1)

    def read(self):
        return self.state.count


class EverySecond:
    """What changes follows from a count, so a count that has run on hides it."""

    def __init__(self):
        self.calls = 0
        self.total = 0.0

    def update(self, value):
        self.calls += 1
        if self.calls % 2 == 0:
            self.total += value.mean().item()

    def read(self):
        return self.total + self.calls


class Draws:
    def __init__(self):
        self.generator = random.Random(0)
        self.latest = 0.0

    def update(self, value):
        self.latest = self.generator.random()

    def read(self):
        return self.latest


class OnALibrarysObject:
    """As a count is that the user keeps on a trainer's state."""

    def __init__(self):
        self.text = UserString("")
        self.text.rows = 0

    def update(self, value):
        self.text.rows += len(value)

    def read(self):
        return self.text.rows


class Meter:
    """Its mean follows no rule if the counts are those of the rows."""

    def __init__(self):
        self.latest = 0.0
        self.total = 0.0
        self.count = 0
        self.mean = 0.0

    def update(self, value, count):
        self.latest = value
        self.total += value * count
        self.count += count
        self.mean = self.total / self.count


STATES = [GlobalCount, ClassCount, average_in_a_closure, Ring, History, Queue, Log, Lazy, Rebuilt]
STATES += [EverySecond, Draws, OnALibrarysObject]


def train(model, loss, window=1, fault=None, before_batch=lambda step: None, **options):
    """With no `fault`, keepstep is left out."""
    optimizer = toy.sgd(model.parameters())
    with Guarded(model, optimizer, auto_microbatch=options or True) if fault else nullcontext() as guarded:
        for step in range(STEPS):
            before_batch(step)
            is_last = (step + 1) % window == 0
            if fault:
                fault.now = step
                guarded.backward(loss, toy.batch(step), accumulate=not is_last)
            else:
                loss(toy.batch(step)).backward()
            if is_last and fault:
                guarded.step()
            elif is_last:
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def steered(kind, fault=None, window=1):
    """The state sets the next batch's loss weight, so nothing in its own batch shows it."""
    model = toy.Net(fault)
    state = kind()
    settings = {}

    def loss(x):
        state.update(x)
        return toy.error(model(x), x) * settings["weight"]

    weights = train(model, loss, window, fault, lambda _: settings.update(weight=1 + state.read() / 10))
    return weights, state.read()
