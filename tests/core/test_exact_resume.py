"""`Guarded.batches`, `state_dict` and `load_state_dict`: a resumed loop equals an unbroken one."""

import base64
import copy
import io
import itertools
import tracemalloc
import types
import zlib

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from keepstep import CheckpointError, ConfigurationError
from keepstep._guards.exact_resume import comparing, reading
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
    if kind == "equal rows" or (done == 12 and kind.startswith(("equal passes", "placed rows"))):
        assert "no whole pass of them is skipped" in caplog.text
    else:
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


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(comparing, "_HELD_BYTES", 1)


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("kind", ["stream that changes in between", "rows that change in between"])
def test_batches_that_were_too_large_to_hold_are_loaded_once_more(kind):
    build = placed_data.LOADERS[kind]
    state = state_after(12, build(0))
    assert rest_after(state, build(12)) == list(build(12))
    assert rest_after(state, build(0)) == list(build(0))[12:]


@pytest.mark.usefixtures("little_room")
def test_and_stop_the_run_if_they_cannot_come_back():
    state = state_after(12, placed_data.Queue(range(30)))
    with pytest.raises(CheckpointError, match=r"another batch.* up to batch 12.* does not start over"):
        rest_after(state, placed_data.Queue(placed_data.changed_late(12)))


@pytest.mark.usefixtures("little_room")
def test_equal_passes_that_were_too_large_to_hold_lose_no_batch_either():
    rows = placed_data.passes(3)
    state = state_after(12, placed_data.Stream(rows))
    assert rest_after(state, placed_data.Stream(rows[12:])) == rows[12:]
    with pytest.raises(CheckpointError, match=r"whether the epoch is over.*same_data"):
        rest_after(state, iter(rows[12:]))
    with pytest.raises(CheckpointError, match=r"do not show whether.*does not start over"):
        rest_after(state, placed_data.Queue(rows[12:]))


@pytest.mark.parametrize("done", [5000, 5001, 7000, 10000])
def test_a_cycle_goes_on_at_its_place_after_more_than_memory_holds(done):
    state = state_after(done, itertools.cycle(range(5000)))
    with Guarded(toy.Net()) as guarded:
        guarded.load_state_dict(state)
        resumed = itertools.islice(guarded.batches(itertools.cycle(range(5000))), 6000)
        assert list(resumed) == [row % 5000 for row in range(done, done + 6000)]


@pytest.mark.parametrize("done", [13, 14, 17, 23, 25, 29])
def test_equal_passes_that_are_placed_at_the_start_of_the_saved_one_go_on_inside_it(done, caplog):
    rows = placed_data.passes(3)
    state = state_after(done, placed_data.Stream(rows))
    assert rest_after(state, placed_data.Stream(rows[done - done % 12 :])) == rows[done:]
    assert "no whole pass of them is skipped" in caplog.text


@pytest.mark.parametrize("done", [4, 5, 8, 10, 11])
def test_endless_shards_of_different_lengths_go_on_at_their_places(done):
    def case():
        def shard():
            return placed_data.Stream(itertools.cycle(range(4 + ranks.rank())))

        model, _ = engines.wrap("ddp", toy.Net())
        with Guarded(model) as guarded:
            epoch = guarded.batches(shard())
            for _ in range(done):
                next(epoch)
            guarded.load_state_dict(guarded.state_dict())
            return list(itertools.islice(guarded.batches(shard()), 12))

    assert ranks.run(case) == [[row % length for row in range(done, done + 12)] for length in (4, 5)]


@pytest.mark.parametrize("done", [10, 13, 20])
def test_a_cycle_of_a_shuffled_loader_keeps_its_order(done):
    class Cycle:
        def __iter__(self):
            return itertools.cycle(DataLoader(range(10), shuffle=True))

    with Guarded(toy.Net()) as guarded:
        epoch = guarded.batches(Cycle())
        for _ in range(done):
            next(epoch)
        state = guarded.state_dict()
        unbroken = list(itertools.islice(epoch, 15))
        guarded.load_state_dict(state)
        assert list(itertools.islice(guarded.batches(Cycle()), 15)) == unbroken


def test_equal_passes_that_start_over_are_exact_if_that_is_declared():
    stream = placed_data.Stream(rows := placed_data.passes(3))
    state = state_after(17, stream)
    assert rest_after(state, stream) == rows[5:]
    with Guarded(toy.Net(), exact_resume={"same_data": True}) as guarded:
        guarded.load_state_dict(state)
        assert list(guarded.batches(stream)) == rows[17:]


def test_a_first_batch_that_comes_again_by_chance_begins_no_pass(caplog):
    stream = placed_data.Stream([*range(10), 0, *range(10, 20)])
    assert rest_after(state_after(15, stream), stream) == stream.rows[15:]
    assert not caplog.text


@pytest.mark.parametrize("again_at", [1, 3, 6])
def test_nor_does_it_leave_one_rank_with_more_batches_than_its_peer(again_at):
    def case():
        rows = list(range(20))
        if ranks.rank() == 0:
            rows[again_at] = rows[0]
        model, _ = engines.wrap("ddp", toy.Net())
        with Guarded(model) as guarded:
            assert len(list(itertools.islice(guarded.batches(placed_data.Stream(rows)), 12))) == 12
            guarded.load_state_dict(guarded.state_dict())
            return list(guarded.batches(placed_data.Stream(rows)))

    assert ranks.run(case) == [list(range(12, 20))] * 2


def test_a_loader_that_reads_equal_passes_by_index_skips_them_all():
    loader = DataLoader(rows := placed_data.passes(3))
    assert rest_after(state_after(17, loader), loader) == rows[17:]


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("wrap", [iter, enumerate, lambda rows: itertools.islice(rows, 20)])
def test_an_iterator_goes_on_at_its_place_after_more_than_memory_holds(wrap):
    assert rest_after(state_after(12, wrap(range(30))), wrap(range(30))) == list(wrap(range(30)))[12:]


class Restarting:
    """An iterator that begins anew after its end."""

    def __init__(self):
        self.count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count = (self.count + 1) % 4
        if not self.count:
            raise StopIteration
        return self.count


@pytest.mark.parametrize(("done", "rest"), [(2, [3]), (3, [])])
def test_a_look_at_the_next_batch_takes_neither_it_nor_the_epochs_end(done, rest):
    assert rest_after(state_after(done, Restarting()), Restarting()) == rest


def test_a_stream_that_ends_before_its_length_is_not_read_again():
    stream = placed_data.SizedStream(range(15), 3)
    assert rest_after(state_after(12, stream), stream) == []


class ShuffledLate:
    """It draws for the first time after its first shard."""

    def __iter__(self):
        yield from range(4)
        yield from (torch.randperm(4) + 4).tolist()


@pytest.mark.parametrize("draws_in_between", [False, True])
def test_a_look_at_the_next_batch_draws_as_its_fetch_would(draws_in_between, caplog):
    state = state_after(4, ShuffledLate())
    expected = list(ShuffledLate())[4:], torch.rand(()).item()
    with Guarded(toy.Net()) as guarded:
        guarded.load_state_dict(state)
        epoch = guarded.batches(ShuffledLate())
        torch.rand(int(draws_in_between))
        assert (list(epoch), torch.rand(()).item()) == expected
    assert ("may differ" in caplog.text) == draws_in_between


@pytest.mark.parametrize("kind", ["tensor", "array", "object"])
def test_one_value_of_a_large_batch_shows_that_the_data_has_changed(kind):
    def large(is_changed):
        rows = torch.arange(20.0)[:, None].repeat(1, 50_000)
        rows[6, 31_234] += is_changed
        forms = {"tensor": rows, "array": rows.numpy(), "object": map(Graph, rows)}
        return list(forms[kind])

    state = state_after(12, large(False))
    assert [len(rest_after(state, large(is_changed))) for is_changed in (False, True)] == [8, 20]


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes


def test_batches_in_memory_that_the_loader_uses_again_come_back_as_they_were():
    def reusing(start):
        memory = torch.zeros(())
        return (Graph(memory.fill_(row)) for row in placed_data.changed_late(start))

    with Guarded(toy.Net()) as guarded:
        guarded.load_state_dict(state_after(12, reusing(0)))
        assert [int(each.nodes) for each in guarded.batches(reusing(12))] == placed_data.changed_late(12)


class Yielding(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Wrapping(DataLoader):
    """Its persistent iterator is not torch's own, as with the node loaders of torch_geometric."""

    def _get_iterator(self):
        return Wrapped(super()._get_iterator())


class Wrapped:
    def __init__(self, inner):
        self.inner = inner
        self._reset = inner._reset

    def __next__(self):
        return next(self.inner)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader, Yielding, Wrapping])
def test_starting_persistent_workers_takes_nothing_from_a_queue(kind):
    def loader():
        return kind(placed_data.Queue(range(9)), num_workers=1, persistent_workers=True)

    with Guarded(toy.Net()) as guarded:
        assert len(list(guarded.batches(loader()))) == 9
        state = guarded.state_dict()
    assert rest_after(state, loader()) == list(range(9))


def test_a_bookmark_with_no_digests_drops_only_what_can_come_back(little_room, caplog):
    state = state_after(12, placed_data.Stream(range(30)))
    state["bookmarks"] = [Bookmark.decode(state["bookmarks"][0])._replace(prefix=None).encode()]
    assert rest_after(state, placed_data.Queue(range(12, 30))) == list(range(12, 30))
    assert "too many to hold" in caplog.text and "another batch" not in caplog.text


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


def noisy_epoch(rows, state=None, stop=None):
    """The loader and the steps draw from the same generators. Returns the batches, and the last state."""
    noisy_data.seed(100 * bool(state))
    batches = []
    with Guarded(toy.Net()) as guarded:
        if state:
            guarded.load_state_dict(state)
        for batch in itertools.islice(guarded.batches(DataLoader(rows)), stop):
            batches.append(batch.item())
            noisy_data.augmented(batch)
        return batches, guarded.state_dict()


@pytest.mark.parametrize("kind", [noisy_data.Rows, noisy_data.Stream])
def test_every_batch_is_compared_also_if_the_steps_draw_between_those_of_the_loader(kind):
    rows = torch.arange(30.0)
    unbroken, _ = noisy_epoch(kind(rows))
    _, state = noisy_epoch(kind(rows), stop=12)
    assert noisy_epoch(kind(rows), state)[0] == unbroken[12:]
    rows[6] = 100
    assert len(noisy_epoch(kind(rows), state)[0]) == 30


def test_an_epoch_that_went_on_with_new_data_is_resumed_in_its_turn():
    _, state = noisy_epoch(noisy_data.Stream(torch.arange(30.0)), stop=12)
    new = noisy_data.Stream(torch.arange(100.0, 130.0))
    unbroken, _ = noisy_epoch(new, state)
    assert noisy_epoch(new, noisy_epoch(new, state, stop=9)[1])[0] == unbroken[9:]


def test_past_the_limit_on_random_states_no_batch_is_skipped(monkeypatch, caplog):
    monkeypatch.setattr(reading, "_NOTED_STATES", 5)
    rows = noisy_data.Rows(torch.arange(30.0))
    assert len(noisy_epoch(rows, noisy_epoch(rows, stop=6)[1])[0]) == 24
    assert len(noisy_epoch(rows, noisy_epoch(rows, stop=7)[1])[0]) == 30
    assert "No batch is skipped" in caplog.text and "same_data" in caplog.text


def test_a_loader_that_draws_alone_needs_no_further_random_states(monkeypatch):
    monkeypatch.setattr(reading, "_NOTED_STATES", 0)
    loader = DataLoader(noisy_data.Rows(torch.arange(30.0)))
    assert len(rest_after(state_after(12, loader), loader)) == 18


class Tokenizer:
    def save_pretrained(self, folder):
        raise NotImplementedError

    def __getstate__(self):
        raise AssertionError("It is no data.")


def test_batches_of_large_objects_are_all_compared():
    def images(changed):
        return [
            {"image": bytes([99 if row == changed else row]) * 2**21, "tokenizer": Tokenizer()}
            for row in range(9)
        ]

    state = state_after(7, images(None))
    assert [len(rest_after(state, images(changed))) for changed in (None, 4)] == [2, 9]
