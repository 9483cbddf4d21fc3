"""A small language model, and losses of many kinds, each with the remedy that is exact for it."""

import contextlib
import math
import random
from functools import partial

import torch
from torch import nn
from torch.nn import functional

from keepstep.loop import Guarded
from support import engines, ranks, toy
from support.faults import Memory

VOCABULARY = 11
WIDTH = 8
HIDDEN = 48


class Layer(nn.Module):
    _fsdp_wrap = True  # Composer's mark

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self, layers=4):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x).float()


def batch(step, rank=0, rows=8, length=24):
    """Each row has a prompt that is not labelled, and then padding."""
    draw = torch.Generator().manual_seed(1000 * step + rank)
    places = torch.arange(length)
    ids, other = torch.randint(1, VOCABULARY, (2, rows, length), generator=draw)
    mask = places < torch.randint(4, length + 1, (rows, 1), generator=draw)
    labels = ids.masked_fill(~mask | (places < torch.randint(3, (rows, 1), generator=draw)), -100)
    weights = torch.rand(rows, generator=draw) + 0.1
    counted = {"weights": weights, "num_items_in_batch": (labels != -100).sum()}
    return {"ids": ids, "other": other, "mask": mask.long(), "labels": labels, **counted}


def each_token(model, batch):
    return functional.cross_entropy(model(batch["ids"]).mT, batch["other"], reduction="none")


def samples(model, batch):
    return each_token(model, batch).mean()


def labels(model, batch, **options):
    return functional.cross_entropy(model(batch["ids"]).mT, batch["labels"], **options)


def shifted(model, batch):
    return functional.cross_entropy(model(batch["ids"])[:, :-1].mT, batch["labels"][:, 1:])


def masked(model, batch):
    return (each_token(model, batch) * batch["mask"]).sum() / batch["mask"].sum()


def weighted_rows(model, batch):
    return (each_token(model, batch).mean(1) * batch["weights"]).sum() / batch["weights"].sum()


def mean_of_row_means(model, batch):
    return ((each_token(model, batch) * batch["mask"]).sum(1) / batch["mask"].sum(1)).mean()


def stacked_pairs(model, batch):
    chosen, rejected = each_token(model, batch).mean(1).chunk(2)
    return -functional.logsigmoid(rejected - chosen).mean()


def layer_drop(model, batch):
    return samples(model, batch) * (1 + random.random())


def class_weights(model, batch):
    return labels(model, batch, weight=torch.arange(VOCABULARY) + 1.0)


def in_batch_negatives(model, batch):
    first, second = model(torch.cat([batch["ids"], batch["other"]])).mean(1).chunk(2)
    return functional.cross_entropy(5 * first @ second.T, torch.arange(len(first)))


def load_balancing(model, batch, factor=0.1):
    logits = model(batch["ids"])
    load = logits.softmax(-1).mean((0, 1)).square().sum()
    return functional.cross_entropy(logits.mT, batch["labels"]) + factor * VOCABULARY * load


def two_counts(model, batch):
    logits = model(batch["ids"])
    return functional.cross_entropy(logits.mT, batch["labels"]) + logits.square().mean()


def self_scaled(model, batch):
    logits = model(batch["ids"])
    term = logits.square().mean()
    return functional.cross_entropy(logits.mT, batch["other"]) + term / term.detach()


def by_position(model, batch):
    each = each_token(model, batch).mean(1)
    return (each * torch.linspace(0.5, 1.5, len(each))).mean()


def normalized_advantages(model, batch):
    advantages = batch["weights"] - batch["weights"].mean()
    return (each_token(model, batch).mean(1) * advantages).mean()


def in_pairs(batch, size):
    pairs = len(batch["ids"]) // 2
    spans = [
        range(start, min(start + max(1, size // 2), pairs)) for start in range(0, pairs, max(1, size // 2))
    ]
    rows = [[*span, *(row + pairs for row in span)] for span in spans]
    return [{name: each[own] if each.ndim else each for name, each in batch.items()} for own in rows]


def summed(model, batch):
    return labels(model, batch, reduction="sum") / 100


def over_num_items(model, batch):
    return labels(model, batch, reduction="sum") / batch["num_items_in_batch"]


def penalized(model, batch):
    return labels(model, batch) + 0.01 * model.head.weight.square().sum()


# Each loss, with the options that declare it.
DECLARED = {
    "samples": (samples, {"weight": "samples"}),
    "labels": (labels, {"weight": "tokens"}),
    "shifted labels": (shifted, {"weight": "tokens"}),
    "a mask": (masked, {"weight": lambda batch: batch["mask"].sum()}),
    "weighted rows": (weighted_rows, {"weight": lambda batch: batch["weights"].sum()}),
    "a mean of row means": (mean_of_row_means, {"weight": "samples"}),
    "a sum": (summed, {"weight": "sum"}),
    "num_items_in_batch": (over_num_items, {"weight": "sum"}),
    "a weight penalty": (penalized, {"weight": "tokens"}),
    "stacked pairs": (stacked_pairs, {"split": in_pairs}),
    "one draw for the batch": (layer_drop, {"weight": "samples"}),
}
COUPLED = {
    "class weights": class_weights,
    "in-batch negatives": in_batch_negatives,
    "load balancing": load_balancing,
    "a term too small to show": partial(load_balancing, factor=1e-5),
    "flooding": lambda model, batch: (samples(model, batch) - 2).abs() + 2,
    "a term scaled by its own value": self_scaled,
    "two counts": two_counts,
    "a root": lambda model, batch: samples(model, batch).sqrt(),
    "a sum and a penalty": lambda m, b: labels(m, b, reduction="sum") / 100 + m.head.weight.square().sum(),
    "the worst row": lambda model, batch: each_token(model, batch).mean(1).max(),
    "weights by position": by_position,
    "normalized advantages": normalized_advantages,
}
EVERY_LOSS = {name: loss for name, (loss, _) in DECLARED.items()} | COUPLED


def limited(loss, rows):
    """The loss, with room for so many rows. Only a split gets under that."""

    def compute(model, batch):
        value = loss(model, batch)
        if torch.is_grad_enabled() and len(next(iter(batch.values()))) > rows:
            raise torch.OutOfMemoryError("CUDA out of memory. (too many rows)")
        return value

    return compute


def train(loss, build=Model, data=batch, steps=3, window=1, memory=None, **options):
    """In a plain loop. With no `memory`, keepstep is left out. Returns the model and keepstep's metrics."""
    model = build()
    metrics = {}
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    random.seed(0)
    if memory is None:
        for step in range(steps):
            loss(model, data(step)).backward()
            if (step + 1) % window == 0:
                optimizer.step()
                optimizer.zero_grad()
        return model, metrics
    with Guarded(model, optimizer, auto_microbatch=options) as guarded:
        for step in range(steps):
            rows = data(step)
            accumulate = (step + 1) % window > 0
            with memory(step) if callable(memory) else memory:
                guarded.backward(lambda part: loss(model, part), rows, accumulate=accumulate)
            if not accumulate:
                guarded.step()
        metrics = metrics_of(guarded)
    return model, metrics


def need(loss, build=Model, data=batch):
    """The bytes of one batch's pass."""
    model = build()
    rows = data(0)
    with Memory() as memory:
        loss(model, rows).backward()
    return memory.peak


def assert_recovers(loss, fraction=0.65, from_step=0, tolerance=2e-6, **job):
    """Under a budget of that fraction of what a batch needs. Returns keepstep's metrics."""
    limit = Memory(fraction * need(loss, **{key: job[key] for key in ("build", "data") if key in job}))
    model, metrics = train(loss, memory=lambda step: limit if step >= from_step else Memory(), **job)
    expected, _ = train(loss, **job)
    assert limit.failures
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)
    return metrics


def assert_is_split(loss, rows=2, tolerance=2e-6, **job):
    """Returns keepstep's metrics."""
    model, metrics = train(limited(loss, rows), memory=contextlib.nullcontext(), **job)
    expected, _ = train(loss, **job)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)
    assert metrics["train_microbatch_size"] <= rows
    return metrics


class WithLoss(nn.Module):
    """Sharded parameters are whole only inside a forward, and some losses read them."""

    def __init__(self, model, loss):
        super().__init__()
        self.model = model
        self.loss = loss

    def forward(self, rows):
        return self.loss(self.model, rows)


def assert_ranks_recover(
    engine,
    loss,
    fraction=0.65,
    build=Model,
    data=batch,
    units=(Layer,),
    steps=3,
    limited_steps=3,
    rows=None,
    **options,
):
    """With rank 1 under the budget at first, or with room for so many `rows`, against one unsharded process.

    Returns keepstep's metrics.
    """
    limit = math.inf if rows else fraction * need(loss, build, data)

    def load(step, rank):
        random.seed(1000 * step + rank)  # so that the reference draws what each rank does
        return data(step, rank)

    def case():
        tight = limited(loss, rows) if rows and ranks.rank() == 1 else loss
        model, optimizer = engines.wrap(engine, inner := WithLoss(build(), tight), units)
        memory = Memory(limit) if ranks.rank() == 1 else Memory()
        with Guarded(model, optimizer, auto_microbatch=options) as guarded:
            for step in range(steps):
                own = load(step, ranks.rank())
                inner.loss = tight if step < limited_steps else loss
                with memory if step < limited_steps else Memory():
                    guarded.backward(model, own)
                guarded.step()
            metrics = metrics_of(guarded)
        assert bool(memory.failures) == (ranks.rank() == 1 and not rows)
        return engines.full_weights(model), metrics

    weights, metrics = zip(*ranks.run(case), strict=True)
    expected = toy.reference(steps, model=build(), loss=loss, data=load)
    toy.assert_same(weights, expected, prefix="model.", tolerance=2e-6)
    return metrics[1]


def metrics_of(guarded):
    return {name.removeprefix("keepstep/"): n for name, n in guarded._session._loop.metrics().items()}


def remedy(metrics, rows=8):
    used = {"split": metrics.get("train_microbatch_size", rows) < rows}
    used |= {"recomputed": metrics.get("recomputed_blocks"), "cut": metrics.get("head_chunks")}
    used |= {"offloaded": metrics.get("offloading")}
    return " and ".join(name for name, is_used in used.items() if is_used)
