"""A remedy is taken back once memory allows, at the price of few lost attempts."""

import torch
from torch import nn

from keepstep.loop import Guarded


def count_passes(rows_that_fit, sizes):
    """The passes with gradients, and the attempts that were lost."""
    model = nn.Linear(4, 1)
    counts = [0, 0]

    def loss(x):
        counts[0] += torch.is_grad_enabled()
        if len(x) > rows_that_fit(step) and torch.is_grad_enabled():
            counts[1] += 1
            raise torch.OutOfMemoryError
        return model(x).square().mean()

    torch.manual_seed(0)
    with Guarded(model, auto_microbatch={"weight": "samples"}) as guarded:
        for step, size in enumerate(sizes):  # noqa: B007
            model.zero_grad()
            guarded.backward(loss, torch.randn(size, 4))
    return counts


def test_one_spike_does_not_slow_the_rest_of_the_run():
    assert count_passes(lambda step: 4 if step == 3 else 16, [16] * 400)[0] < 500


def test_few_attempts_are_lost_under_a_steady_limit():
    assert count_passes(lambda step: 4, [16] * 400)[1] < 8


def test_a_short_batch_does_not_set_the_size_of_the_others():
    assert count_passes(lambda step: 1 if step == 0 else 16, [2, 16, 16])[0] == 2 + 3 * 2
