"""Ranks take different paths while blocks are recomputed, or while probes run."""

import pytest
import torch

from keepstep.loop import Guarded
from support import engines, ranks, routes, toy

STEPS = 5


def rooted(model, x):
    return toy.error(model(x), x).sqrt()


def plain(model, x):
    return toy.error(model(x), x)


# Each model and loss, and how many attempts of the second step fail.
JOBS = {
    "split": (routes.Skipping, plain, 4),
    "some recomputed": (routes.Skipping, rooted, 2),
    "offloaded": (routes.Skipping, rooted, 4),
    "nested units": (lambda: routes.Maze(3), rooted, 2),
}


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp1", "fsdp2", "zero2", "zero3"))
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.in_ci(engine=["fsdp2", "zero3"], name=["some recomputed", "split"])
def test_against_one_process(engine, name):
    build, loss, failures = JOBS[name]

    def case():
        units = (routes.Unit, toy.Block)
        remaining = [*range(failures * ranks.rank())]
        model, optimizer = engines.wrap(engine, build(), units, routes.decaying_sgd)

        def failing(x):
            value = loss(model, x)
            if step == 1 and torch.is_grad_enabled() and remaining:
                raise torch.OutOfMemoryError(remaining.pop())
            return value

        with Guarded(model, optimizer, auto_microbatch={"weight": "samples"}) as guarded:
            for step in range(STEPS):
                guarded.backward(failing, routes.routed_batch(step))
                guarded.step()
            metrics = guarded._session._loop.metrics()
        assert metrics["keepstep/retries"] == failures and metrics["keepstep/divergent_passes"]
        assert metrics["keepstep/recomputed_blocks"]
        assert ("keepstep/offloading" in metrics) == (name == "offloaded")
        return engines.full_weights(model)

    expected = routes.reference(engine, build(), STEPS, loss=loss, data=routes.routed_batch)
    toy.assert_same(ranks.run(case), expected)
