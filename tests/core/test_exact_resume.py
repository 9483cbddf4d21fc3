"""`Guarded.batches`, `state_dict` and `load_state_dict`: a resumed loop equals an unbroken one."""

import copy
import io

import pytest
import torch

from keepstep import ConfigurationError
from keepstep.loop import Guarded
from support import engines, noisy_data, ranks, toy


def train(kind, resume=None):
    """Returns the weights, and a checkpoint from after each batch and each epoch."""
    model, optimizer = engines.wrap("ddp", noisy_data.net())
    loader, saved = noisy_data.loader(kind), []
    noisy_data.seed(100 * bool(resume))

    def save(epoch):
        states = [epoch, model.state_dict(), optimizer.state_dict(), guarded.state_dict()]
        torch.save(states, buffer := io.BytesIO())
        saved.append(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))

    with Guarded(model, optimizer) as guarded:
        first, *states = copy.deepcopy(resume) or [0]
        for owner, state in zip((model, optimizer, guarded), states, strict=False):
            owner.load_state_dict(state)
        for epoch in range(first, 3):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            for batch in guarded.batches(loader):
                guarded.backward(lambda x: toy.error(model(x), x), batch)
                guarded.step()
                save(epoch)
            save(epoch + 1)
    return engines.full_weights(model), saved


@pytest.mark.parametrize("kind", noisy_data.KINDS)
@pytest.mark.in_ci(kind=["generator", "stream", "stateful"])
def test_from_every_batch_and_every_epoch(kind, caplog):
    def case():
        unbroken, saved = train(kind)
        resumed = {index: train(kind, saved[index])[0] for index in range(3, 9)}
        return noisy_data.differing(resumed, unbroken), caplog.text

    assert ranks.run(case) == [([], "")] * 2


def test_without_a_loader_the_random_state_alone_is_restored():
    with Guarded(toy.Net()) as guarded:
        guarded.state_dict(), torch.rand(1)
        state, expected = guarded.state_dict(), torch.rand(3)
        guarded.load_state_dict(state)
        assert torch.rand(3).equal(expected)


def test_another_kind_of_state_is_refused():
    with Guarded(model := toy.Net()) as guarded, pytest.raises(ConfigurationError, match="what state_dict"):
        guarded.load_state_dict(model.state_dict())
