"""A random tree of modules through which each rank takes a random path of its own."""

import random

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import toy


class Unit(nn.Module):
    """Has experts of its own, nested units, and a frozen layer. All of one size, so that mix-ups fit."""

    _fsdp_wrap = True

    def __init__(self, shape, depth):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(toy.WIDTH, toy.WIDTH) for _ in range(2))
        self.frozen = nn.Linear(toy.WIDTH, toy.WIDTH).requires_grad_(False) if shape.random() < 0.3 else None
        self.units = nn.ModuleList(Unit(shape, depth + 1) for _ in range(shape.randrange(3 - depth)))

    def forward(self, x, seed, checkpoints=()):
        route = random.Random(seed)
        for expert in route.sample(list(self.experts), route.randrange(3)):
            x = x + 0.3 * expert(x).tanh()
        x = x * 1.0 if self.frozen is None else x + 0.3 * self.frozen(x).tanh()
        return visit(self.units, x, route, checkpoints)


def visit(units, x, route, checkpoints):
    for unit in route.choices(list(units), k=route.randrange(len(units) + 2)) if units else ():
        seed = route.random()
        x = (
            checkpoint(unit, x, seed, use_reentrant=route.choice(checkpoints))
            if checkpoints
            else unit(x, seed)
        )
    return x


class Maze(nn.Module):
    def __init__(self, seed, checkpoints=()):
        super().__init__()
        torch.manual_seed(seed)
        self.checkpoints = checkpoints
        shape = random.Random(seed)
        self.stem = nn.Linear(toy.WIDTH, toy.WIDTH)
        self.head = nn.Linear(toy.WIDTH, toy.WIDTH)
        self.head.weight = self.stem.weight
        self.units = nn.ModuleList(Unit(shape, 1) for _ in range(3))
        self.never = Unit(shape, 2)

    def forward(self, x):
        """The data picks the path."""
        route = random.Random(round(float(x[0, 0].detach()), 1) if x.dtype is torch.float32 else 0)
        return self.head(visit(self.units, self.stem(x), route, self.checkpoints))


class Skipping(toy.Net):
    """Skips the blocks that the data picks, the same for any part of a batch."""

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            if x[0, index] > 0:
                x = torch.cat([x[:, : toy.BLOCKS], block(x)[:, toy.BLOCKS :]], 1)
        return self.head(x)


def routed_batch(step, rank=None, size=toy.BATCH):
    x = toy.batch(step, rank, size)
    x[:, : toy.BLOCKS] = x[0, : toy.BLOCKS].clone()
    return x


def decaying_sgd(parameters):
    """With momentum and weight decay, a zero gradient is not the same as none."""
    return torch.optim.SGD(
        [p for p in parameters if p.requires_grad], lr=0.05, momentum=0.9, weight_decay=0.1
    )


def as_engine_would(engine, optimizer, units=(Unit, toy.Block)):
    """The reference's optimizer, with zeros where the engine gives them to a parameter that no rank used."""

    def build_for(model):
        built = optimizer(model.parameters())
        groups = [[p] for p in model.parameters()] if engine != "fsdp1" else flat_groups(model, units)
        trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
        if engine == "fsdp1":  # using a frozen part of a flat parameter gives the whole a gradient
            model.requires_grad_(True)

        def fill(*_):
            for group in groups:
                is_used = engine.startswith("zero") or any(p.grad is not None for p in group)
                for parameter in group:
                    if parameter not in trained:
                        parameter.grad = None
                    elif is_used and parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)

        built.register_step_pre_hook(fill)
        return built

    return build_for


def flat_groups(model, units):
    groups = []
    taken = set()
    for module in reversed(list(model.modules())):
        if isinstance(module, units) or module is model:
            groups.append([p for p in module.parameters() if p not in taken])
            taken.update(groups[-1])
    return groups


def reference(engine, model, steps, world=2, optimizer=decaying_sgd, units=(Unit, toy.Block), **options):
    build = as_engine_would(engine, optimizer, units)
    return toy.reference(steps, world, model, optimizer=lambda _: build(model), **options)
