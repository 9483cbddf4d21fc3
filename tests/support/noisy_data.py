"""Data and a model that draw from every global generator, for tests of an exact resume."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from support import toy
from support.ranks import rank, world_size

BATCHES, SIZE = 5, 4  # of an epoch, on each rank
KINDS = ["distributed", "shuffled", "generator", "workers", "stream", "stateful", "stateful_stream"]


def seed(offset=0):
    """A resumed script passes another offset: nothing may depend on how it has seeded."""
    for seeding in (random.seed, np.random.seed, torch.manual_seed):
        seeding(rank() + offset)


def net():
    model = toy.Net()
    model.blocks[1].up = nn.Sequential(nn.Dropout(0.3), model.blocks[1].up)
    return model


def augmented(row):
    return row + 0.1 * (torch.randn_like(row) + random.random() + np.random.rand())


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return augmented(self.rows[index])


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(augmented, self.rows)


class StatefulStream(Stream):
    place = 0

    def __iter__(self):
        while self.place < len(self.rows):
            self.place += 1
            yield augmented(self.rows[self.place - 1])
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def loader(kind, **options):
    common = Rows(toy.batch(0, 0, BATCHES * SIZE * world_size()))
    own = toy.batch(1, size=BATCHES * SIZE)
    if kind in ("distributed", "workers", "persistent"):
        options |= {"num_workers": int(kind != "distributed"), "persistent_workers": kind == "persistent"}
        return DataLoader(common, SIZE, sampler=DistributedSampler(common, world_size(), rank()), **options)
    if kind == "stateful":
        sampler = StatefulDistributedSampler(common, world_size(), rank())
        return StatefulDataLoader(common, SIZE, sampler=sampler, **options)
    if kind == "stateful_stream":
        return StatefulDataLoader(StatefulStream(own), SIZE, **options)
    if kind == "stream":
        return DataLoader(Stream(own), SIZE, **options)
    generator = torch.Generator().manual_seed(7) if kind == "generator" else None
    return DataLoader(Rows(own), SIZE, shuffle=True, generator=generator, **options)


def declaration(kind):
    """ExactResume's options under Lightning, where a stream with no state is declared."""
    return {"same_data": kind == "stream"}


def differing(resumed, unbroken):
    """The names of the resumed runs whose weights are not those of the unbroken one, bit for bit."""
    assert resumed
    return [name for name, found in resumed.items() if any(not found[k].equal(unbroken[k]) for k in unbroken)]
