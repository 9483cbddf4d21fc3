"""Loaders of numbered rows that something other than keepstep has put in place, or that cannot go back."""

import itertools
import multiprocessing
import queue
import random

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Sampler
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

ROWS = 30


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class SizedStream(Stream):
    """Its length is that of the whole epoch, wherever it starts."""

    def __init__(self, rows, start):
        super().__init__(rows[start:])
        self.length = len(rows)

    def __len__(self):
        return self.length


class Queue(IterableDataset):
    """Hands each row out once, to whichever process asks, as a broker does that keeps the offset itself."""

    def __init__(self, rows):
        self.rows = multiprocessing.get_context("fork").Queue()
        for row in rows:
            self.rows.put(row)

    def __iter__(self):
        while True:
            try:
                yield self.rows.get(timeout=0.2)
            except queue.Empty:
                return


class IndexedQueue:
    """Takes no notice of the index, as a replay buffer may."""

    def __init__(self, rows):
        self.rows = iter(rows)

    def __len__(self):
        return ROWS

    def __getitem__(self, _):
        return next(self.rows)


class Offset(Sampler):
    def __init__(self, start):
        self.start = start

    def __len__(self):
        return ROWS

    def __iter__(self):
        return iter(range(self.start, ROWS))


class UntilStep(Sampler):
    """Goes through its indices again and again, for the steps that are left. Its length is all the steps."""

    def __init__(self, indices, start):
        self.indices = indices
        self.start = start

    def __len__(self):
        return ROWS

    def __iter__(self):
        passes = itertools.chain.from_iterable(itertools.repeat(self.indices))
        return itertools.islice(passes, ROWS - self.start)


class CutLoader(DataLoader):
    def __init__(self, start):
        super().__init__(range(ROWS))
        self.start = start

    def __iter__(self):
        return itertools.islice(super().__iter__(), ROWS - self.start)


def with_placed_stock_sampler(start):
    sampler = StatefulDistributedSampler(rows := [7] * ROWS, 1, 0)
    sampler.load_state_dict({"yielded": start})
    return DataLoader(rows, sampler=sampler)


class Cursor(IndexedQueue):
    """It can be placed through its state."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Shuffled(Sampler):
    """Draws an order from a global generator, and leaves out the indices before `start`."""

    def __init__(self, draw, start=0):
        self.draw = draw
        self.start = start

    def __len__(self):
        return ROWS

    def __iter__(self):
        yield from self.draw()[self.start :]


class ShuffledStream(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(by_python()[self.start :])


def by_torch():
    return torch.randperm(ROWS).tolist()


def by_python():
    return random.sample(range(ROWS), ROWS)


def changed_late(start):
    """Other data, which begins as the old did."""
    return [row if row < 3 or not start else 100 + row for row in range(ROWS)]


def changed_in_between(start):
    return [100 if start and row == 3 else row for row in range(ROWS)]


def passes(count):
    return [*range(12)] * count


# Each takes the number of rows that have been trained on.
LOADERS = {
    "placed stream": lambda start: DataLoader(Stream(range(start, ROWS))),
    "placed sampler": lambda start: DataLoader(range(ROWS), sampler=Offset(start)),
    "queue": lambda start: DataLoader(Queue(range(start, ROWS))),
    "queue with a worker": lambda start: DataLoader(Queue(range(start, ROWS)), num_workers=1),
    "shorter stream": lambda start: DataLoader(Stream(range(100, 104) if start else range(ROWS))),
    "new rows": lambda start: DataLoader(range(100 * start, 100 * start + ROWS)),
    "stream that changes late": lambda start: DataLoader(Stream(changed_late(start))),
    "rows that change late": lambda start: DataLoader(changed_late(start)),
    "stream that changes in between": lambda start: DataLoader(Stream(changed_in_between(start))),
    "rows that change in between": lambda start: DataLoader(changed_in_between(start)),
    "queue that changes late": lambda start: DataLoader(Queue(changed_late(start))),
    "cursor behind a shuffled index": lambda start: DataLoader(
        Cursor(range(start, start + ROWS)), shuffle=True
    ),
    "queue behind an index": lambda start: DataLoader(IndexedQueue(range(start, start + ROWS))),
    "placed rows that repeat": lambda start: DataLoader(Stream(([1, 2] * ROWS)[start:])),
    "equal passes": lambda start: DataLoader(Stream(passes(3)[start:])),
    "equal passes with a length": lambda start: DataLoader(SizedStream(passes(3), start)),
    "stream that is cut by the step": lambda start: DataLoader(Stream(range(ROWS - start))),
    "sampler that is cut by the step": lambda start: DataLoader(range(8), sampler=UntilStep(range(8), start)),
    "loader that is cut by the step": CutLoader,
    "placed stock sampler": with_placed_stock_sampler,
    "equal rows": lambda start: DataLoader(Stream([7] * (ROWS - start))),
}

# These go on at their place only if the script seeds as it did before.
SEEDED_LOADERS = {
    "torch's shuffle": lambda start: DataLoader(range(ROWS), sampler=Shuffled(by_torch, start)),
    "Python's shuffle": lambda start: DataLoader(range(ROWS), sampler=Shuffled(by_python, start)),
    "stream": lambda start: DataLoader(ShuffledStream(start)),
    "stream in a worker": lambda start: DataLoader(ShuffledStream(start), num_workers=1),
}

# Arguments with which a StatefulDataLoader's state has the count of indices, and not their order.
ORDERS_WITHOUT_STATE = {
    "torch's sampler": lambda: {"sampler": RandomSampler(range(ROWS))},
    "own sampler": lambda: {"sampler": Shuffled(by_torch)},
    "batch sampler": lambda: {"batch_sampler": BatchSampler(Shuffled(by_python), 1, False)},
    "worker": lambda: {"sampler": RandomSampler(range(ROWS)), "num_workers": 1},
}
