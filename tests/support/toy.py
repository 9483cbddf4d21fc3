"""A small model, its data, declared faults, and the unsharded run that everything is compared with."""

from dataclasses import dataclass

import torch
from torch import nn

from support.ranks import rank

WIDTH = 8
BATCH = 8
BLOCKS = 3
UNTIL_SPLIT = 4  # failures in backward: of the batch, its retry, and two tries at recomputing


@dataclass
class Fault:
    """Raises so many `times` when `ranks` reach `place` of `block` at `step`, after `skip` visits."""

    place: str = "nowhere"
    step: int = 0
    block: int = 1
    ranks: tuple = (1,)
    skip: int = 0
    times: int = 1
    error: type = torch.OutOfMemoryError
    message: str = "CUDA out of memory. (injected)"
    now: int = -1
    fired: bool = False

    def set_step(self, step):
        self.now = step

    def visit(self, place, block=None):
        is_here = place == self.place and block in (None, self.block) and self.now == self.step
        if is_here and rank() in self.ranks and not self.fired:
            self.skip -= 1
            if self.skip < 0:
                self.fired = -self.skip >= self.times
                raise self.error(self.message)


class Block(nn.Module):
    _fsdp_wrap = True  # Composer's mark

    def __init__(self, index=0, fault=None):
        super().__init__()
        self.index = index
        self.fault = fault or Fault()
        self.up = nn.Linear(WIDTH, WIDTH)
        self.down = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        hidden = self.up(x).tanh()
        self.fault.visit("forward" if self.training else "eval", self.index)
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self.fault.visit("backward", self.index))
        return x + self.down(hidden)


class Net(nn.Module):
    def __init__(self, fault=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block(index, fault) for index in range(BLOCKS))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class HoldingLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return error(self.model(x), x)


def error(output, x):
    return (output - x.flip(-1)).square().mean()


def batch(step, of_rank=None, size=BATCH):
    seed = 1000 * step + (rank() if of_rank is None else of_rank)
    return torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(seed))


def loader(steps, size=BATCH):
    rows = torch.cat([batch(step, size=size) for step in range(steps)])
    return torch.utils.data.DataLoader(rows, batch_size=size)


def sgd(parameters):
    """Unlike Adam, SGD shows a gradient of the wrong scale."""
    return torch.optim.SGD([p for p in parameters if p.requires_grad], lr=0.05, momentum=0.9)


def reference(steps, world=2, model=None, loss=None, data=batch, accumulate=1, clip=None, optimizer=sgd):
    """The weights of one process that averages the ranks' gradients."""
    model = model or Net()
    loss = loss or (lambda model, x: error(model(x), x))
    optimizer = optimizer(model.parameters())
    for step in range(steps):
        for of_rank in range(world):
            (loss(model, data(step, of_rank)) / world / accumulate).backward()
        if (step + 1) % accumulate == 0 or step + 1 == steps:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def freezing_reference(model, trains, steps, **options):
    """Like `reference`, with the second block frozen at each step for which `trains(step)` is false."""
    data = options.pop("data", batch)

    def set_and_load(step, of_rank):
        model.blocks[1].requires_grad_(trains(step))
        return data(step, of_rank)

    return reference(steps, model=model, data=set_and_load, **options)


def assert_same(results, expected, prefix="", tolerance=1e-6):
    results = list(results)
    assert results
    for weights in results:
        found = {name.removeprefix(prefix): value for name, value in weights.items()}
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


class Positions(nn.Module):
    """A frozen table that regrows in forward, as sinusoidal positions do."""

    def __init__(self):
        super().__init__()
        self.grow(4)

    def grow(self, rows):
        self.table = nn.Parameter(torch.arange(rows * WIDTH).view(rows, WIDTH).float().sin())
        self.table.requires_grad = False

    def forward(self, x):
        if len(x) > len(self.table):
            if len(x) == 6:  # both ways occur in models
                del self.table
            self.grow(len(x))
        return x + self.table[: len(x)]


def growing_batch(step, of_rank=None):
    """Only rank 1's get longer."""
    return batch(step, of_rank, 4 + step * ((rank() if of_rank is None else of_rank) == 1))


def with_positions(net):
    net.blocks[1].up = nn.Sequential(Positions(), net.blocks[1].up)
    return net


def uneven_reference(steps, optimizer=sgd, accumulate=1, divisor=1):
    """`steps` lists the batches of the ranks that have a loss. A window with none takes no step."""
    model = Net()
    optimizer = optimizer(model.parameters())
    for index, batches in enumerate(steps):
        for x in batches:
            (error(model(x), x) / len(batches) / divisor).backward()
        if (index + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}
