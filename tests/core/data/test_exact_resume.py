"""`Guarded.batches`, `state_dict` and `load_state_dict`: a resumed loop equals an unbroken one."""

import base64
import copy
import io
import itertools
import random
import tracemalloc
import types
import zlib
from functools import partial

import numpy
import pytest
import torch
from lightning.fabric.wrappers import _FabricDataLoader
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from keepstep import ConfigurationError
from keepstep._data import comparing, recorder
from keepstep._data.bookmark import Bookmark
from keepstep.loop import Guarded
from support import engines, noisy_data, placed_data, ranks, toy


def train(kind, resume=None):
    """Returns the weights, and a checkpoint from after each batch and each epoch."""
    model, optimizer = engines.wrap("ddp", noisy_data.net())
    loader = noisy_data.loader(kind)
    saved = []
    noisy_data.seed(100 * bool(resume))

    def save(epoch):
        states = [epoch, model.state_dict(), optimizer.state_dict(), guarded.state_dict()]
        buffer = io.BytesIO()
        torch.save(states, buffer)
        saved.append(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))

    with Guarded(model, optimizer, exact_resume={"same_data": kind.endswith("stream")}) as guarded:
        first, *states = copy.deepcopy(resume) or [0]
        for owner, state in zip((model, optimizer, guarded), states, strict=False):
            owner.load_state_dict(state)
        for epoch in range(first, 3):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            for batch in guarded.batches(loader, epoch=epoch):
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
        guarded.state_dict()
        torch.rand(1)
        state = guarded.state_dict()
        expected = torch.rand(3)
        guarded.load_state_dict(state)
        assert torch.rand(3).equal(expected)


def test_another_kind_of_state_is_refused():
    model = toy.Net()
    with Guarded(model) as guarded, pytest.raises(ConfigurationError, match="what state_dict"):
        guarded.load_state_dict(model.state_dict())


def first_epoch(guarded, loader):
    """The tests of which data may be skipped take batches without training on them."""
    return guarded.batches(loader, epoch=0, done_when_saved=True)


def state_after(batches, loader):
    with Guarded(toy.Net()) as guarded:
        epoch = first_epoch(guarded, loader)
        for _ in range(batches):
            next(epoch)
        return guarded.state_dict()


def rest_after(state, loader, stop=None, same_data=False):
    with Guarded(toy.Net(), exact_resume={"same_data": same_data}) as guarded:
        guarded.load_state_dict(state)
        return list(itertools.islice(first_epoch(guarded, loader), stop))


@pytest.mark.parametrize("kind", placed_data.LOADERS)
@pytest.mark.parametrize("done", [5, 12])
def test_a_loader_that_does_not_give_the_saved_epoch_loses_no_batch(kind, done, caplog):
    build = placed_data.LOADERS[kind]
    assert rest_after(state_after(done, build(0)), build(done)) == list(build(done))
    assert "No batch is skipped" in caplog.text


def test_a_stream_of_random_batches_that_is_cut_by_the_step_gives_them_all():
    def draws(count):
        return (torch.rand(()).item() for _ in range(count))

    assert len(rest_after(state_after(12, draws(24)), draws(12))) == 12


def trained_on(build, state=None, stop=None, passes_over=lambda number: False, same_data=False):
    """A seeded script. Returns each row with a number that its step has drawn, and the last state."""
    model = toy.Net()
    noisy_data.seed()
    seen = []
    with Guarded(model, exact_resume={"same_data": same_data}) as guarded:
        loader = build()
        if state:
            guarded.load_state_dict(state)
        for number, row in enumerate(itertools.islice(guarded.batches(loader, epoch=0), stop)):
            if passes_over(number):
                continue
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(0))
            seen.append((int(row), torch.rand(()).item()))
        return seen, guarded.state_dict()


@pytest.mark.parametrize("kind", placed_data.SEEDED_LOADERS)
def test_a_loader_that_is_placed_by_seeding_as_before_draws_the_same_order(kind):
    build = placed_data.SEEDED_LOADERS[kind]
    unbroken, _ = trained_on(partial(build, 0))
    _, state = trained_on(partial(build, 0), stop=5)
    assert trained_on(partial(build, 5), state)[0] == unbroken[5:]


@pytest.mark.current
def test_so_does_one_that_accelerate_has_skipped_to_another_length():
    from accelerate import skip_first_batches

    def build(start):
        return skip_first_batches(DataLoader(range(30), shuffle=True), start)

    def case():
        unbroken, _ = trained_on(partial(build, 0))
        _, state = trained_on(partial(build, 0), stop=5)
        assert trained_on(partial(build, 5), state)[0] == unbroken[5:]

    # accelerate keeps its state for the life of the process, and later tests would inherit it.
    ranks.run(case, 1)


def test_and_a_stream_with_a_shuffle_buffer_that_the_loop_passes_over():
    def build():
        rows = list(range(30))
        while rows:
            yield rows.pop(random.randrange(min(8, len(rows))))

    unbroken, _ = trained_on(build)
    _, state = trained_on(build, stop=5)
    resumed, _ = trained_on(build, state, passes_over=lambda number: number < 5)
    assert sorted(dict(resumed)) == sorted(dict(unbroken[5:]))


@pytest.mark.parametrize("kind", placed_data.ORDERS_WITHOUT_STATE)
def test_a_declared_stateful_loader_whose_state_lacks_the_order_is_read_again(kind, caplog):
    def build():
        return StatefulDataLoader(range(30), **placed_data.ORDERS_WITHOUT_STATE[kind]())

    unbroken, _ = trained_on(build)
    _, state = trained_on(build, stop=5)
    resumed, state = trained_on(build, state, stop=7, same_data=True)
    assert resumed + trained_on(build, state, same_data=True)[0] == unbroken[5:]
    assert not caplog.text


@pytest.mark.current
@pytest.mark.parametrize("is_first_epoch", [False, True])
@pytest.mark.parametrize("same_data", [False, True])
def test_accelerates_stateful_loader_that_shuffles_loses_no_row(is_first_epoch, same_data):
    from accelerate.data_loader import prepare_data_loader

    def build():
        rows = DataLoader(range(300), shuffle=True)
        return prepare_data_loader(rows, num_processes=1, process_index=0, use_stateful_dataloader=True)

    def case():
        loader = build()
        if not is_first_epoch:
            list(loader)
        seen, state = trained_on(lambda: loader, stop=5)
        rest = rest_after(state, build(), same_data=same_data)
        assert {*dict(seen), *map(int, rest)} == set(range(300))
        # accelerate opens a new loader at once, which changes the order that it draws. That iterator suits
        # only a first epoch, and an attempt to load the state discards it.
        assert len(rest) == 295 + 5 * (is_first_epoch == same_data)

    torch.manual_seed(0)
    ranks.run(case, 1)


@pytest.mark.parametrize("place", [2, 5, 9])
@pytest.mark.parametrize("same_data", [False, True])
def test_a_state_that_the_user_has_loaded_wins(place, same_data, caplog):
    def build(done=0):
        loader = StatefulDataLoader(range(30), shuffle=True)
        if done:
            assert len(list(itertools.islice(loader, done))) == done
            loader.load_state_dict(loader.state_dict())
        return loader

    unbroken, _ = trained_on(build)
    _, state = trained_on(build, stop=5)
    resumed, state = trained_on(partial(build, place), state, stop=4, same_data=same_data)
    assert ("loaded another state" in caplog.text) == (place != 5)
    resumed += trained_on(build, state, same_data=True)[0]
    assert list(dict(resumed)) == list(dict(unbroken[place:]))


@pytest.mark.parametrize("owner", ["loader", "sampler"])
def test_a_declared_state_of_the_users_own_is_trusted_whatever_the_transforms_draw(owner):
    class Keeping:
        place = 0

        def state_dict(self):
            return {"place": self.place}

        def load_state_dict(self, state):
            self.place = state["place"]

        def __len__(self):
            return 30

        def __iter__(self):
            while self.place < 30:
                self.place += 1
                random.random()
                yield self.place - 1

    def build():
        keeping = Keeping()
        keeping.sampler = RandomSampler(range(30))
        if owner == "loader":
            return keeping
        return StatefulDataLoader(range(30), sampler=keeping)

    rest = rest_after(state_after(5, build()), build(), same_data=True)
    assert list(map(int, rest)) == list(range(5, 30))


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_declared_stateful_loader_is_not_read_again_if_its_sampler_draws_nothing(is_batched):
    class Noting(list):
        def __getitem__(self, index):
            loaded.append(index)
            return index + random.random() / 2

    def build():
        if is_batched:
            return StatefulDataLoader(
                Noting(range(30)), batch_sampler=Buckets(placed_data.Offset(0), 1, False)
            )
        return StatefulDataLoader(Noting(range(30)), sampler=placed_data.Offset(0))

    loaded = []
    _, state = trained_on(build, stop=5)
    _, state = trained_on(build, state, stop=0, same_data=True)
    resumed, _ = trained_on(build, state, same_data=True)
    assert list(dict(resumed)) == list(range(5, 30))
    assert loaded == list(range(30))


def test_no_batch_is_skipped_if_that_order_does_not_come_back(caplog):
    def build():
        loader = StatefulDataLoader(range(300), sampler=RandomSampler(range(300)), num_workers=1)
        # As accelerate does. It opens the loader, whose order is thus drawn before the epoch begins.
        loader.state_dict()
        return loader

    torch.manual_seed(1)
    resumed = rest_after(state_after(5, build()), build(), same_data=True)
    assert sorted(resumed) == list(range(300))
    assert "may lack its order" in caplog.text


@pytest.mark.parametrize("kind", ["loader that is cut by the step", "placed stock sampler"])
def test_fabrics_wrapper_does_not_hide_that_a_loader_may_be_placed(kind):
    def build(start):
        return _FabricDataLoader(placed_data.LOADERS[kind](start))

    assert rest_after(state_after(5, build(0)), build(5)) == list(build(5))


class Buckets(BatchSampler):
    pass


STREAMS = {
    "stream": lambda: DataLoader(placed_data.Stream(range(30))),
    "stream with a length": lambda: DataLoader(placed_data.SizedStream(range(30), 0)),
    "stream that ends before its length": lambda: placed_data.SizedStream(range(15), 3),
    "equal passes": lambda: placed_data.Stream(placed_data.passes(3)),
    "cycle": lambda: itertools.cycle(range(5)),
    "generator": lambda: (row for row in range(30)),
    "enumerated": lambda: enumerate(range(30)),
    "own sampler": lambda: DataLoader(range(30), sampler=placed_data.Offset(0)),
    "own batch sampler": lambda: DataLoader(
        range(30), batch_sampler=Buckets(placed_data.Offset(0), 1, False)
    ),
    "combined": lambda: iter(CombinedLoader([placed_data.SizedStream(range(30), 0)])),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_loader_that_could_have_been_placed_is_skipped_only_if_its_data_is_declared(kind, caplog):
    build = STREAMS[kind]
    epoch = list(itertools.islice(build(), 60))
    state = state_after(12, build())
    assert rest_after(state, build(), 48, same_data=True) == epoch[12:]
    assert not caplog.text
    assert rest_after(state, build(), 60) == epoch
    assert "your code may have placed the loader" in caplog.text and "same_data" in caplog.text


class Collating(DataLoader):
    """It leaves the reading to its base, as the loaders of torch_geometric and MONAI do."""

    def __init__(self, rows):
        super().__init__(rows, collate_fn=sum)


INDEXED = {
    "list": lambda: list(range(30)),
    "tensor": lambda: torch.arange(30),
    "subclass": lambda: Collating(range(30)),
    "equal passes": lambda: DataLoader(placed_data.passes(3)),
    "listed batches": lambda: DataLoader(range(30), batch_sampler=[[row] for row in range(30)]),
    "array of indices": lambda: DataLoader(range(30), sampler=numpy.arange(30)),
    "subclass of a sampler": lambda: DataLoader(range(30), batch_sampler=Buckets(range(30), 1, False)),
}


@pytest.mark.parametrize("kind", INDEXED)
def test_a_loader_that_is_read_by_index_needs_no_declaration(kind, caplog):
    build = INDEXED[kind]
    assert rest_after(state_after(17, build()), build()) == list(build())[17:]
    assert not caplog.text


def test_a_stream_is_not_read_before_the_loop_asks_for_a_batch():
    queue = iter(range(12, 30))
    state = state_after(12, iter(range(30)))
    assert rest_after(state, queue, 0) == []
    assert list(queue) == list(range(12, 30))


class Counted:
    pickled = 0

    def __getstate__(self):
        self.pickled += 1


def test_only_batches_that_a_resume_would_compare_are_pickled():
    batch = Counted()
    state_after(3, iter([batch] * 5))
    assert batch.pickled == 0
    state_after(3, [batch] * 5)
    assert batch.pickled == 3


@pytest.mark.parametrize("is_stream", [False, True], ids=["other data", "a stream"])
def test_all_ranks_skip_or_none_does(is_stream):
    def loader(start):
        rows = range(start, start + 20)
        if is_stream and ranks.rank():
            return placed_data.SizedStream(rows, 0)
        return rows

    def case():
        model, _ = engines.wrap("ddp", toy.Net())
        with Guarded(model) as guarded:
            epoch = first_epoch(guarded, loader(0))
            assert [next(epoch) for _ in range(12)][-1] == 11
            guarded.load_state_dict(guarded.state_dict())
            return list(first_epoch(guarded, loader(ranks.rank())))

    assert ranks.run(case) == [list(range(20)), list(range(1, 21))]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_rank_that_had_run_out_stays_so_while_its_peer_goes_on(kind):
    def case():
        def loader():
            return kind(range(3 + 5 * ranks.rank()))

        model, _ = engines.wrap("ddp", toy.Net())
        with Guarded(model) as guarded:
            list(itertools.islice(first_epoch(guarded, loader()), 5))
            guarded.load_state_dict(guarded.state_dict())
            return list(map(int, first_epoch(guarded, loader())))

    assert ranks.run(case) == [[], [5, 6, 7]]


def test_batches_that_differ_only_where_an_excerpt_does_not_look():
    def padded(start):
        rows = torch.zeros(20, 1, 4096)
        rows[:, 0, 1] = torch.arange(20) + start
        return list(rows)

    assert [len(rest_after(state_after(5, padded(0)), padded(start))) for start in (0, 5)] == [15, 20]


def test_batches_of_any_class_are_known_again():
    def objects(start):
        return [types.SimpleNamespace(x=torch.tensor(row)) for row in range(start, start + 20)]

    state = state_after(12, objects(0))
    assert [int(each.x) for each in rest_after(state, objects(0))] == list(range(12, 20))
    assert [int(each.x) for each in rest_after(state, objects(12))] == list(range(12, 32))


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(comparing, "_HELD_BYTES", 1)


@pytest.mark.usefixtures("little_room")
@pytest.mark.parametrize("kind", ["rows that change late", "rows that change in between"])
def test_batches_that_were_too_large_to_hold_are_loaded_once_more(kind):
    build = placed_data.LOADERS[kind]
    state = state_after(12, build(0))
    assert rest_after(state, build(12)) == list(build(12))
    assert rest_after(state, build(0)) == list(build(0))[12:]


@pytest.mark.usefixtures("little_room")
def test_a_queue_that_begins_as_before_loses_no_batch_however_little_room_there_is():
    rows = placed_data.changed_late(12)
    assert rest_after(state_after(12, placed_data.Queue(range(30))), placed_data.Queue(rows)) == rows


@pytest.mark.parametrize("done", [4, 5, 8, 10, 11])
def test_declared_shards_of_different_lengths_go_on_at_their_places(done):
    def case():
        def shard():
            return placed_data.Stream(itertools.cycle(range(4 + ranks.rank())))

        model, _ = engines.wrap("ddp", toy.Net())
        with Guarded(model, exact_resume={"same_data": True}) as guarded:
            epoch = first_epoch(guarded, shard())
            for _ in range(done):
                next(epoch)
            guarded.load_state_dict(guarded.state_dict())
            return list(itertools.islice(first_epoch(guarded, shard()), 12))

    assert ranks.run(case) == [[row % length for row in range(done, done + 12)] for length in (4, 5)]


@pytest.mark.parametrize("done", [10, 13, 20])
def test_a_declared_cycle_of_a_shuffled_loader_keeps_its_order(done):
    class Cycle:
        def __iter__(self):
            return itertools.cycle(DataLoader(range(10), shuffle=True))

    with Guarded(toy.Net(), exact_resume={"same_data": True}) as guarded:
        epoch = first_epoch(guarded, Cycle())
        for _ in range(done):
            next(epoch)
        state = guarded.state_dict()
        unbroken = list(itertools.islice(epoch, 15))
        guarded.load_state_dict(state)
        assert list(itertools.islice(first_epoch(guarded, Cycle()), 15)) == unbroken


@pytest.mark.parametrize("again_at", [1, 6, 11, 12])
@pytest.mark.parametrize("same_data", [False, True])
def test_a_batch_that_comes_again_on_one_rank_leaves_the_ranks_even(again_at, same_data):
    def case():
        rows = list(range(20))
        if ranks.rank() == 0:
            rows[again_at] = rows[0]
        model, _ = engines.wrap("ddp", toy.Net())
        with Guarded(model, exact_resume={"same_data": same_data}) as guarded:
            assert len(list(itertools.islice(first_epoch(guarded, placed_data.Stream(rows)), 12))) == 12
            guarded.load_state_dict(guarded.state_dict())
            assert list(first_epoch(guarded, placed_data.Stream(rows))) == rows[12 * same_data :]

    ranks.run(case)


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
        return DataLoader(
            placed_data.changed_late(start), None, collate_fn=lambda row: Graph(memory.fill_(row))
        )

    with Guarded(toy.Net()) as guarded:
        guarded.load_state_dict(state_after(12, reusing(0)))
        assert [int(each.nodes) for each in first_epoch(guarded, reusing(12))] == placed_data.changed_late(12)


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
@pytest.mark.parametrize("same_data", [False, True])
@pytest.mark.in_ci(same_data=[True])
def test_starting_persistent_workers_takes_nothing_from_a_queue(kind, same_data):
    def loader():
        return kind(placed_data.Queue(range(9)), num_workers=1, persistent_workers=True)

    with Guarded(toy.Net()) as guarded:
        assert len(list(guarded.batches(loader()))) == 9
        state = guarded.state_dict()
    assert rest_after(state, loader(), same_data=same_data) == list(range(9))


def test_a_bookmark_with_no_digests_is_compared_by_its_last_batch():
    state = state_after(12, DataLoader(range(30)))
    state["bookmarks"] = [Bookmark.decode(state["bookmarks"][0])._replace(prefix=None).encode()]
    assert rest_after(state, DataLoader(range(30))) == list(range(12, 30))
    assert rest_after(state, DataLoader(placed_data.IndexedQueue(range(12, 42)))) == list(range(12, 42))


def test_fields_of_the_digests_that_are_not_known_are_left_aside():
    state = state_after(12, range(30))
    bookmark = Bookmark.decode(state["bookmarks"][0])
    state["bookmarks"] = [bookmark._replace(prefix=(*bookmark.prefix, 0, 0)).encode()]
    assert rest_after(state, range(30)) == list(range(12, 30))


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
        for batch in itertools.islice(first_epoch(guarded, DataLoader(rows)), stop):
            batches.append(batch.item())
            noisy_data.augmented(batch)
        return batches, guarded.state_dict()


def test_every_batch_is_compared_also_if_the_steps_draw_between_those_of_the_loader():
    data = noisy_data.Rows(torch.arange(30.0))
    unbroken, _ = noisy_epoch(data)
    _, state = noisy_epoch(data, stop=12)
    assert noisy_epoch(data, state)[0] == unbroken[12:]
    data.rows[6] = 100
    assert len(noisy_epoch(data, state)[0]) == 30


def test_an_epoch_that_went_on_with_new_data_is_resumed_in_its_turn():
    _, state = noisy_epoch(noisy_data.Rows(torch.arange(30.0)), stop=12)
    new = noisy_data.Rows(torch.arange(100.0, 130.0))
    unbroken, _ = noisy_epoch(new, state)
    assert noisy_epoch(new, noisy_epoch(new, state, stop=9)[1])[0] == unbroken[9:]


def test_past_the_limit_on_random_states_no_batch_is_skipped(monkeypatch, caplog):
    monkeypatch.setattr(recorder, "_NOTED_STATES", 5)
    rows = noisy_data.Rows(torch.arange(30.0))
    assert len(noisy_epoch(rows, noisy_epoch(rows, stop=6)[1])[0]) == 24
    assert len(noisy_epoch(rows, noisy_epoch(rows, stop=7)[1])[0]) == 30
    assert "No batch is skipped" in caplog.text and "same_data" in caplog.text


def test_a_loader_that_draws_alone_needs_no_further_random_states(monkeypatch):
    monkeypatch.setattr(recorder, "_NOTED_STATES", 0)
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
