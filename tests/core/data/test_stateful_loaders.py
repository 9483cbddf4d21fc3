"""A plain loop's stateful loader gets its saved state only from the user, or if its data is declared."""

import copy
import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from keepstep._data import skipping
from keepstep.loop import Guarded
from support import engines, ranks, toy

pytestmark = pytest.mark.current

ROWS = 12
DONE = 5


def indexed(rows):
    return StatefulDataLoader(rows, batch_size=None)


def distributed(rows):
    sampler = StatefulDistributedSampler(rows, 1, 0, shuffle=False)
    return StatefulDataLoader(rows, batch_size=None, sampler=sampler)


def stream(rows, skipped=0):
    import datasets

    data = datasets.Dataset.from_dict({"row": list(rows)}).to_iterable_dataset()
    if skipped:
        data = data.skip(skipped)
    return StatefulDataLoader(data, batch_size=None, collate_fn=lambda item: item["row"])


class Endless(IterableDataset):
    """Each epoch goes on where the last has stopped."""

    def __init__(self, first):
        self.first = first
        self.place = 0

    def __iter__(self):
        while True:
            self.place += 1
            yield self.first + self.place - 1

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def run(loader, saved=(), stop=None, epoch=0, engine="ddp", same_data=False, loads_state=False):
    """Returns the rows, the weights and a checkpoint, whose last part is the loader's state."""
    model, optimizer = engines.wrap(engine, toy.Net())
    rows = []
    with Guarded(model, optimizer, exact_resume={"same_data": same_data}) as guarded:
        owners = [model, optimizer, guarded, loader]
        for owner, state in zip(owners[: 3 + loads_state], copy.deepcopy(saved), strict=False):
            owner.load_state_dict(state)
        for row in itertools.islice(guarded.batches(loader, epoch=epoch), stop):
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row))
            guarded.step()
            rows.append(row)
        saved = copy.deepcopy([owner.state_dict() for owner in owners])
    return rows, engines.full_weights(model), saved


def reference(rows):
    return toy.reference(len(rows), data=lambda step, of_rank: toy.batch(rows[step], of_rank))


OLD = range(ROWS)
NEW = range(100, 100 + ROWS)
CHANGED = [*OLD[:3], 100, *OLD[4:]]

# The loader of the first run, that of the resumed one, its options, and the rows that it must train on.
RESUMES = {
    "indexed": (indexed, lambda: indexed(OLD), {}, OLD[DONE:]),
    "distributed sampler": (distributed, lambda: distributed(OLD), {}, OLD[DONE:]),
    "declared stream": (stream, lambda: stream(OLD), {"same_data": True}, OLD[DONE:]),
    "stream that the user loads": (stream, lambda: stream(OLD), {"loads_state": True}, OLD[DONE:]),
    "new rows": (indexed, lambda: indexed(NEW), {}, NEW),
    "one changed row": (distributed, lambda: distributed(CHANGED), {}, CHANGED),
    "new stream": (stream, lambda: stream(NEW), {}, NEW),
    "stream that the user skips": (stream, lambda: stream(OLD, DONE), {}, OLD[DONE:]),
}


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.in_ci(engine=["ddp"])
def test_a_resume_ends_on_the_weights_of_one_process_that_has_trained_on_all_the_rows(engine, caplog):
    def case():
        weights = {}
        for kind, (build, build_again, options, _) in RESUMES.items():
            _, _, saved = run(build(OLD), stop=DONE, engine=engine)
            caplog.clear()
            _, weights[kind], _ = run(build_again(), saved, engine=engine, **options)
            is_left_alone = kind.startswith(("new", "one changed")) or kind.endswith("skips")
            assert ("No batch is skipped" in caplog.text) == (is_left_alone and ranks.rank() == 0), kind
        return weights

    results = ranks.run(case)
    for kind, (*_, rest) in RESUMES.items():
        toy.assert_same([weights[kind] for weights in results], reference([*OLD[:DONE], *rest]))


@pytest.mark.parametrize(
    ("options", "first", "expected"),
    [({}, 100, 100), ({"same_data": True}, 0, DONE), ({"loads_state": True}, 0, DONE)],
)
def test_a_state_is_carried_into_the_next_epoch_on_the_same_terms(options, first, expected, caplog):
    def case():
        _, _, saved = run(indexed(Endless(0)), stop=DONE)
        rows, _, _ = run(indexed(Endless(first)), saved, stop=3, epoch=1, **options)
        assert rows == [expected, expected + 1, expected + 2]
        assert ("does not get its saved state" in caplog.text) == (not options)

    ranks.run(case, 1)


def test_another_state_that_the_user_loads_between_epochs_wins(caplog):
    def case():
        _, _, saved = run(indexed(Endless(0)), stop=DONE)
        saved[-1] = run(indexed(Endless(0)), stop=2)[-1][-1]
        rows, _, _ = run(indexed(Endless(0)), saved, stop=3, epoch=1, same_data=True, loads_state=True)
        assert rows == [2, 3, 4]
        assert "loaded another state" in caplog.text

    ranks.run(case, 1)


@pytest.mark.parametrize("options", [{}, {"same_data": True}, {"loads_state": True}])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.in_ci(workers=[0])
def test_a_shuffled_loader_has_the_next_epochs_order_either_way(options, workers, caplog):
    def shuffled():
        return StatefulDataLoader(
            OLD, batch_size=None, shuffle=True, num_workers=workers, persistent_workers=bool(workers)
        )

    def case():
        torch.manual_seed(0)
        loader = shuffled()
        _, _, between_epochs = run(loader)
        unbroken, _, within_epoch = run(loader, epoch=1, stop=DONE)
        rows, _, _ = run(shuffled(), between_epochs, epoch=1, **options)
        assert rows[:DONE] == unbroken
        assert run(shuffled(), within_epoch, epoch=1, **options)[0] == rows[DONE:]
        assert not caplog.text

    ranks.run(case, 1)


@pytest.mark.parametrize("options", [{}, {"same_data": True}, {"loads_state": True}])
def test_only_a_loader_that_gets_no_state_is_read_again_and_the_log_tells_how_to_avoid_that(
    options, monkeypatch, caplog
):
    class Noting(list):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    def case():
        _, _, saved = run(indexed(OLD), stop=DONE)
        run(indexed(Noting(OLD)), saved, **options)
        assert loaded == list(OLD[DONE * bool(options) :])
        assert ("could get its saved state at once" in caplog.text) == (not options)

    loaded = []
    monkeypatch.setattr(skipping, "_MANY_BATCHES", DONE)
    ranks.run(case, 1)


@pytest.mark.current
@pytest.mark.parametrize("options", [{}, {"same_data": True}, {"loads_state": True}])
def test_accelerates_loader_leaves_the_steps_the_random_numbers_of_an_unbroken_run(options):
    from accelerate.data_loader import prepare_data_loader

    def prepared():
        torch.manual_seed(0)
        rows = DataLoader(OLD, shuffle=True, collate_fn=sum)
        return prepare_data_loader(
            rows, num_processes=1, process_index=0, use_stateful_dataloader=True, use_seedable_sampler=True
        )

    def case():
        unbroken, _, _ = run(prepared())
        random_state = torch.get_rng_state()
        _, _, saved = run(prepared(), stop=DONE)
        assert run(prepared(), saved, **options)[0] == unbroken[DONE:]
        assert torch.get_rng_state().equal(random_state)

    ranks.run(case, 1)
