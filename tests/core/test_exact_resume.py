"""`Guarded.batches`, `state_dict` and `load_state_dict`: a resumed loop equals an unbroken one."""

import base64
import copy
import io
import tracemalloc
import types
import zlib

import pytest
import torch

from keepstep import CheckpointError, ConfigurationError
from keepstep._guards.exact_resume.bookmark import Bookmark
from keepstep.loop import Guarded
from support import engines, noisy_data, placed_data, ranks, toy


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


def state_after(batches, loader):
    with Guarded(toy.Net()) as guarded:
        epoch = guarded.batches(loader)
        for _ in range(batches):
            next(epoch)
        return guarded.state_dict()


def rest_after(state, loader):
    with Guarded(toy.Net()) as guarded:
        guarded.load_state_dict(state)
        return list(guarded.batches(loader))


@pytest.mark.parametrize("kind", placed_data.LOADERS)
@pytest.mark.parametrize("done", [5, 12])
def test_a_loader_that_does_not_give_the_saved_epoch_loses_no_batch(kind, done, caplog):
    build = placed_data.LOADERS[kind]
    assert rest_after(state_after(done, build(0)), build(done)) == list(build(done))
    assert "No batch is skipped" in caplog.text


def test_all_ranks_skip_or_none_does():
    def case():
        model, _ = engines.wrap("ddp", toy.Net())
        with Guarded(model) as guarded:
            epoch = guarded.batches(range(20))
            assert [next(epoch) for _ in range(12)][-1] == 11
            guarded.load_state_dict(guarded.state_dict())
            return list(guarded.batches(range(ranks.rank(), 20 + ranks.rank())))

    assert ranks.run(case) == [list(range(20)), list(range(1, 21))]


def test_batches_that_differ_only_where_an_excerpt_does_not_look():
    def padded(start):
        rows = torch.zeros(20, 1, 4096)
        rows[:, 0, 1] = torch.arange(20)
        return placed_data.Stream(rows[start:])

    assert len(rest_after(state_after(5, padded(0)), padded(5))) == 15


def test_batches_of_any_class_are_known_again():
    def objects(start):
        return placed_data.Stream([types.SimpleNamespace(x=torch.tensor(row)) for row in range(start, 20)])

    for start in (0, 12):
        assert [int(each.x) for each in rest_after(state_after(12, objects(0)), objects(start))] == [
            *range(12, 20)
        ]


def test_batches_that_were_dropped_and_cannot_come_back_stop_the_run():
    state = state_after(12, placed_data.Queue(range(30)))
    with pytest.raises(CheckpointError, match="did not give the saved batch 12, and does not start over"):
        rest_after(state, placed_data.Queue(placed_data.changed_late(12)))


def test_a_bookmark_that_inflates_is_refused_before_it_is_unpacked(caplog):
    packer = zlib.compressobj(1)
    packed = b"".join(packer.compress(bytes(2**20)) for _ in range(300)) + packer.flush()
    state = state_after(0, []) | {"bookmarks": [base64.b64encode(packed).decode()]}
    tracemalloc.start()
    try:
        assert rest_after(state, range(3)) == [0, 1, 2]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 150 * 2**20 and "unpacks to more than 64 MiB" in caplog.text


def test_any_bookmark_that_is_written_can_be_read():
    small = Bookmark.decode(state_after(1, range(3))["bookmarks"][0])
    large = small._replace(loader_states=(1, [{"seen": torch.zeros(2**26 + 1, dtype=torch.bool)}]))
    assert len(Bookmark.decode(large.encode()).loader_states[1][0]["seen"]) == 2**26 + 1
