"""A copy of a batch holds the same values, and a write to it reaches the same fields."""

import random

import torch

from keepstep._step.copying import copied


def random_view(base, choices):
    row, column = choices.randrange(5), choices.randrange(5)
    rows, columns = slice(row, choices.randrange(row, 9)), slice(column, None, choices.randint(1, 3))
    view = torch.from_numpy(base.numpy()[rows, columns]) if choices.random() < 0.5 else base[rows, columns]
    return choices.choice([view, view.T, view.view(torch.int32), base[rows].view(torch.uint8)[:, 3:9]])


def test_random_views_of_one_tensor():
    for seed in range(300):
        choices, base = random.Random(seed), torch.arange(64.0).view(8, 8)
        batch = [random_view(base, choices) for _ in range(choices.randint(1, 4))]
        copy = copied(batch)
        torch.testing.assert_close(copy, batch, atol=0, rtol=0)
        copy[0].fill_(7)
        assert torch.equal(base, torch.arange(64.0).view(8, 8)), seed
        batch[0].fill_(7)
        torch.testing.assert_close(copy, batch, atol=0, rtol=0, equal_nan=True)
