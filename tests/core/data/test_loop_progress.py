"""A plain loop's resume skips only batches that the loop is certainly done with, or is declared to be."""

import copy
import itertools
import multiprocessing
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy
import pytest
import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

from keepstep import ConfigurationError
from keepstep.loop import Guarded
from support import engines, ranks, toy

ROWS = range(12)
NOT_SKIPPED = "may not have trained on, so keepstep skips none"

pytestmark = pytest.mark.filterwarnings("error:keepstep")


def ahead_by(lead):
    def prefetch(batches):
        waiting = list(itertools.islice(batches, lead))
        while waiting:
            waiting += itertools.islice(batches, 1)
            yield waiting.pop(0)

    return prefetch


def ahead_in_a_thread(batches):
    """Its lead grows after the first step."""
    with ThreadPoolExecutor(1) as thread:
        waiting = [thread.submit(next, batches, None)]
        while (batch := waiting.pop(0).result()) is not None:
            yield batch
            while len(waiting) < 4:
                waiting.append(thread.submit(next, batches, None))
            wait(waiting)


def in_windows(batches):
    while window := list(itertools.islice(batches, 3)):
        yield from window


def in_reversed_windows(batches):
    while window := list(itertools.islice(batches, 3)):
        yield from reversed(window)


def in_pairs(batches):
    while pair := list(itertools.islice(batches, 2)):
        yield sum(pair)


def without(*rejected):
    return lambda batches: (row for row in batches if row not in rejected)


def without_the_first(count):
    return lambda batches: itertools.islice(batches, count, None)


def stateful():
    return StatefulDataLoader(ROWS, batch_size=None)


class Prefetching:
    def __iter__(self):
        return ahead_by(2)(iter(ROWS))


def run(
    state=None,
    through=iter,
    loader=ROWS,
    stop=None,
    passes=1,
    saves_first=False,
    same_data=False,
    epoch=0,
    set_epoch=None,
    **declaration,
):
    """Returns the rows that were trained on, and a state from each step."""
    model = toy.Net()
    rows = []
    states = []
    with Guarded(model, exact_resume={"same_data": same_data}) as guarded:
        if state:
            guarded.load_state_dict(state)
        if set_epoch is not None:
            loader.sampler.set_epoch(set_epoch)
        for row in itertools.islice(through(guarded.batches(loader, epoch=epoch, **declaration)), stop):
            if saves_first:
                states.append(guarded.state_dict())
            for part in toy.batch(row).chunk(passes):
                guarded.backward(lambda x: toy.error(model(x), x), part)
            rows.append(row)
            if not saves_first:
                states.append(guarded.state_dict())
    return rows, states


def train(engine, through, loader, saved, stop, saves_first, same_data=False, epoch=0, **declaration):
    """Returns the weights, and a checkpoint from the last step."""
    model, optimizer = engines.wrap(engine, toy.Net())
    with Guarded(model, optimizer, exact_resume={"same_data": same_data}) as guarded:
        owners = [model, optimizer, guarded]
        for owner, state in zip(owners, saved, strict=False):
            owner.load_state_dict(state)
        for row in itertools.islice(through(guarded.batches(loader, epoch=epoch, **declaration)), stop):
            if saves_first:
                saved = copy.deepcopy([owner.state_dict() for owner in owners])
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row))
            guarded.step()
            if not saves_first:
                saved = copy.deepcopy([owner.state_dict() for owner in owners])
    return engines.full_weights(model), saved


def reference(rows):
    return toy.reference(len(rows), data=lambda step, of_rank: toy.batch(rows[step], of_rank))


EXACT = {
    "saves after its step": {},
    "saves before its step": {"saves_first": True},
    "declared filter": {"through": without(0, 2, 3, 7), "done_when_saved": True},
    "declared windows": {"through": in_reversed_windows, "done_when_saved": True},
    "declared pairs": {"through": in_pairs, "done_when_saved": True},
    "prefetcher as the loader": {"loader": Prefetching(), "same_data": True},
}


@pytest.mark.parametrize("kind", EXACT)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.in_ci(engine=["ddp"])
def test_a_loop_whose_place_is_known_ends_on_the_weights_of_one_unbroken_process(kind, engine, caplog):
    loop = {"through": iter, "loader": ROWS, "saves_first": False} | EXACT[kind]

    def case():
        _, saved = train(engine, saved=[], stop=3, **loop)
        weights, _ = train(engine, saved=saved, stop=None, **loop)
        assert not caplog.text
        return weights

    toy.assert_same(ranks.run(case), reference(list(loop["through"](iter(ROWS)))))


def test_if_one_rank_fetches_ahead_all_train_on_the_whole_epoch():
    def case():
        through = [iter, ahead_by(1)][ranks.rank()]
        _, saved = train("ddp", through, ROWS, [], stop=3, saves_first=False)
        return train("ddp", through, ROWS, saved, stop=None, saves_first=False)[0]

    toy.assert_same(ranks.run(case), reference([0, 1, 2, *ROWS]))


LOOPS = {
    "one ahead": ahead_by(1),
    "four ahead": ahead_by(4),
    "ahead in a thread": ahead_in_a_thread,
    "reversed windows": in_reversed_windows,
    "pairs": in_pairs,
    "filter": without(0, 5),
}


@pytest.mark.parametrize("kind", LOOPS)
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("build", [lambda: ROWS, stateful], ids=["indexed", "stateful"])
def test_a_loop_that_may_hold_a_batch_gets_the_whole_epoch_and_is_told(kind, passes, build, caplog):
    unbroken, states = run(None, LOOPS[kind], build(), passes=passes)
    for state in states[:4]:
        caplog.clear()
        assert run(state, LOOPS[kind], build(), passes=passes)[0] == unbroken
        assert NOT_SKIPPED in caplog.text and "done_when_saved=True" in caplog.text


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("saves_first", [False, True])
def test_a_loop_that_trains_on_each_batch_in_turn_goes_on_from_every_step(passes, saves_first, caplog):
    _, states = run(passes=passes, saves_first=saves_first)
    for index, state in enumerate(states):
        assert run(state, passes=passes)[0] == list(ROWS[index + 1 - saves_first :])
    assert not caplog.text


@pytest.mark.parametrize(("saves_first", "is_declared"), [(False, False), (True, False), (False, True)])
def test_its_steps_draw_the_random_numbers_of_an_unbroken_run(saves_first, is_declared):
    def draws(state=None):
        drawn = []

        def drawing(batches):
            for row in batches:
                yield row
                drawn.append(torch.rand(()).item())

        _, states = run(state, drawing, saves_first=saves_first, done_when_saved=is_declared)
        return drawn, states

    unbroken, states = draws()
    for index in (2, 3, 5, 6, 10):
        # A row's number is drawn after either save, so a save after the step is followed by that draw.
        assert draws(states[index])[0] == unbroken[index : len(ROWS) - 1 + saves_first]


@pytest.mark.parametrize("step", [0, 5])
def test_a_stateful_loader_that_is_saved_before_the_step_loses_no_batch(step, caplog):
    _, states = run(loader=stateful(), saves_first=True)
    assert run(states[step], loader=stateful())[0] == list(ROWS)
    assert NOT_SKIPPED in caplog.text


def test_the_declaration_may_be_added_for_the_resume_alone(caplog):
    unbroken, states = run(through=in_windows)
    assert run(states[5], in_windows, done_when_saved=True)[0] == unbroken[6:]
    assert not caplog.text


@pytest.mark.parametrize(("through", "rest"), [(ahead_by(1), ROWS), (without(11), ROWS[3:])])
def test_a_lead_lasts_into_the_next_epoch_and_a_dropped_last_batch_does_not(through, rest):
    model = toy.Net()
    with Guarded(model) as guarded:
        epochs = itertools.chain.from_iterable(guarded.batches(ROWS, epoch=epoch) for epoch in range(2))
        rows = through(epochs)
        for row in rows:
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row))
            if row == 2:
                state = guarded.state_dict()
    assert run(state, epoch=1)[0] == list(rest)


def test_a_validation_pass_through_batches_leaves_later_epochs_certain():
    model = toy.Net()
    with Guarded(model) as guarded:
        list(guarded.batches(range(4)))
        for row in itertools.islice(guarded.batches(ROWS, epoch=0), 3):
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row))
        state = guarded.state_dict()
    assert run(state)[0] == list(ROWS[3:])


def in_windows_of_five(batches):
    while window := list(itertools.islice(batches, 5)):
        yield window


# Each gives an epoch's steps, and none lets the loader run out just after the last of them.
EPOCHS = {
    "counted": lambda batches: ([next(batches)] for _ in ROWS),
    "cut short": lambda batches: ([row] for row in itertools.islice(batches, 8)),
    "short last window": in_windows_of_five,
}


@pytest.mark.parametrize("steps", EPOCHS)
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_the_epochs_number_tells_whether_the_saved_one_goes_on(steps, kind, caplog):
    def run_epochs(first=0, state=None):
        """Returns the rows, and for each save its epoch, its state and the count of rows before it."""
        model = toy.Net()
        loader = kind(ROWS, batch_size=None, shuffle=True)
        rows = []
        saves = []
        with Guarded(model) as guarded:
            if state:
                guarded.load_state_dict(state)
            for epoch in numpy.arange(first, 2):
                batches = guarded.batches(loader, epoch=epoch, done_when_saved="window" in steps)
                for window in EPOCHS[steps](batches):
                    for row in window:
                        guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row))
                    rows += window
                    saves.append((epoch, guarded.state_dict(), len(rows)))
                saves.append((epoch + 1, guarded.state_dict(), len(rows)))
        return rows, saves

    torch.manual_seed(0)
    unbroken, saves = run_epochs()
    if "window" not in steps:
        # These loops count their steps from 0, so they go on only between epochs.
        saves = [next(save for save in saves if save[0] == 1)]
    for epoch, state, count in saves:
        assert run_epochs(epoch, state)[0] == unbroken[count:]
    assert not caplog.text


def test_a_prefetcher_that_has_run_out_loses_none_of_the_batches_that_it_holds(caplog):
    _, states = run(through=ahead_by(4))
    assert run(states[9], ahead_by(4))[0] == list(ROWS)
    assert NOT_SKIPPED in caplog.text


def test_a_state_from_before_any_backward_pass_loses_no_batch_that_was_in_hand(caplog):
    _, states = run(through=ahead_by(1), saves_first=True)
    assert run(states[0], ahead_by(1))[0] == list(ROWS)
    assert NOT_SKIPPED in caplog.text


@pytest.mark.parametrize(
    ("through", "is_declared", "rest"), [(ahead_by(2), False, ROWS), (iter, True, ROWS[3:])]
)
def test_a_loop_with_backward_passes_of_its_own_is_skipped_only_if_it_is_declared(through, is_declared, rest):
    with Guarded(toy.Net()) as guarded:
        states = [
            guarded.state_dict() for _ in through(guarded.batches(ROWS, epoch=0, done_when_saved=is_declared))
        ]
        guarded.load_state_dict(states[2])
        assert list(through(guarded.batches(ROWS, epoch=0, done_when_saved=is_declared))) == list(rest)


def until_a_break(batches, train_on):
    for index, row in enumerate(batches):
        train_on(row)
        if index == 7:
            break


def under_a_bar_that_is_kept(batches, train_on):
    bar = tqdm(enumerate(batches), disable=True)
    until_a_break((row for _, row in bar), train_on)
    return bar


def for_as_many_as_there_are(batches, train_on):
    for _, row in zip(ROWS, batches, strict=False):
        train_on(row)
    return batches


def by_hand(batches, train_on):
    for _ in range(8):
        train_on(next(batches))
    return batches


# Each ends an epoch before its loader runs out, and returns what the script still holds at the save.
LEAVING = [until_a_break, under_a_bar_that_is_kept, for_as_many_as_there_are, by_hand]


@pytest.mark.parametrize("loop", LEAVING)
@pytest.mark.parametrize("build", [lambda: ROWS, stateful], ids=["indexed", "stateful"])
def test_an_epoch_with_no_number_that_was_left_takes_nothing_from_the_next(loop, build, caplog):
    def one_epoch(state=None):
        def train_on(row):
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row))
            rows.append(row)

        model = toy.Net()
        rows = []
        with Guarded(model, exact_resume={"same_data": True}) as guarded:
            if state:
                guarded.load_state_dict(state)
            _kept = loop(guarded.batches(build()), train_on)
            return rows, guarded.state_dict()

    first, state = one_epoch()
    assert one_epoch(state)[0] == first
    assert "without the epoch's number" in caplog.text and "epoch=number" in caplog.text


@pytest.mark.parametrize("is_numbered", [False, True])
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.in_ci(engine=["ddp"])
def test_epochs_that_are_cut_short_end_on_the_weights_of_one_unbroken_process(engine, is_numbered):
    def one_epoch(epoch, saved):
        model, optimizer = engines.wrap(engine, toy.Net())
        with Guarded(model, optimizer) as guarded:
            owners = [model, optimizer, guarded]
            for owner, state in zip(owners, saved, strict=False):
                owner.load_state_dict(state)
            for row in guarded.batches(ROWS, epoch=epoch if is_numbered else None):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row))
                guarded.step()
                if row == 3:
                    break
            saved = copy.deepcopy([owner.state_dict() for owner in owners])
        return engines.full_weights(model), saved

    def case():
        _, saved = one_epoch(0, [])
        return one_epoch(1, saved)[0]

    toy.assert_same(ranks.run(case), reference([0, 1, 2, 3] * 2))


def test_a_script_may_move_on_from_an_epochs_last_batch_if_it_gives_the_number(caplog):
    _, states = run(epoch=0)
    assert run(states[-1], epoch=0)[0] == []
    assert run(states[-1], epoch=1)[0] == list(ROWS)
    assert not caplog.text


def test_with_no_number_a_script_that_moves_on_from_an_epochs_last_batch_gets_a_whole_one():
    def case():
        _, saved = train("ddp", iter, ROWS, [], stop=None, saves_first=False, epoch=None)
        return train("ddp", iter, ROWS, saved, stop=None, saves_first=False, epoch=None)[0]

    toy.assert_same(ranks.run(case), reference([*ROWS, *ROWS]))


@pytest.mark.parametrize(("epoch", "is_declared", "first"), [(0, True, 5), (0, False, 0), (None, True, 0)])
def test_a_state_with_no_number_goes_on_if_the_resume_names_the_epoch_and_declares_it(
    epoch, is_declared, first
):
    _, states = run(stop=5, epoch=None)
    assert run(states[-1], epoch=epoch, done_when_saved=is_declared)[0] == list(ROWS[first:])


def distributed(shuffle=True):
    sampler = DistributedSampler(ROWS, num_replicas=1, rank=0, shuffle=shuffle)
    return DataLoader(ROWS, batch_size=None, sampler=sampler)


def order_of(epoch):
    loader = distributed()
    loader.sampler.set_epoch(epoch=epoch)
    return list(loader)


@pytest.mark.parametrize("done", [1, 5, 12])
@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.parametrize("same_data", [False, True])
def test_set_epoch_tells_whether_the_script_goes_on_or_has_moved_on(epoch, done, same_data, caplog):
    rows, states = run(loader=distributed(), epoch=None, set_epoch=epoch)
    resume = partial(run, states[done - 1], same_data=same_data)
    assert resume(loader=distributed(), epoch=None, set_epoch=epoch)[0] == rows[done:]
    assert resume(loader=distributed(), epoch=epoch, set_epoch=epoch)[0] == rows[done:]
    assert resume(loader=distributed(), epoch=None, set_epoch=epoch + 1)[0] == order_of(epoch + 1)
    assert not caplog.text


def test_the_number_in_a_sampler_that_does_not_shuffle_is_not_taken(caplog):
    _, states = run(loader=distributed(shuffle=False), stop=5, epoch=None, set_epoch=0)
    assert run(states[-1], loader=distributed(shuffle=False), epoch=None, set_epoch=0)[0] == list(ROWS)
    assert "without the epoch's number" in caplog.text


@pytest.mark.parametrize("loop", LEAVING)
def test_a_script_that_forgets_set_epoch_and_leaves_an_epoch_gets_the_whole_of_the_next(loop, caplog):
    def train_on(row):
        guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row))

    model = toy.Net()
    with Guarded(model) as guarded:
        _kept = loop(guarded.batches(distributed()), train_on)
        state = guarded.state_dict()
    assert run(state, loader=distributed(), epoch=None)[0] == order_of(0)
    assert "without the epoch's number" in caplog.text


def test_one_that_forgets_it_and_moves_on_from_the_last_batch_ends_on_the_weights_of_one_process():
    def case():
        _, saved = train("ddp", iter, distributed(), [], stop=None, saves_first=False, epoch=None)
        return train("ddp", iter, distributed(), saved, stop=None, saves_first=False, epoch=None)[0]

    toy.assert_same(ranks.run(case), reference(order_of(0) * 2))


def test_the_number_in_a_sampler_that_fabric_sets_is_not_trusted(caplog):
    def wrapped():
        fabric = Fabric(accelerator="cpu", devices=1)
        return fabric.setup_dataloaders(distributed(), use_distributed_sampler=False)

    _, states = run(loader=wrapped(), stop=5, epoch=None, set_epoch=0)
    assert run(states[-1], loader=wrapped(), epoch=None, set_epoch=1)[0] == list(wrapped())
    assert "without the epoch's number" in caplog.text


def test_set_epoch_works_as_before_and_is_put_back_after_an_error():
    original = vars(DistributedSampler)["set_epoch"]
    order = order_of(3)
    with pytest.raises(KeyError, match="in the loop"), Guarded(toy.Net()):
        assert order_of(3) == order
        raise KeyError("in the loop")
    assert vars(DistributedSampler)["set_epoch"] is original


def test_a_loaders_workers_end_when_the_loop_leaves_the_epoch():
    others = set(multiprocessing.active_children())
    with Guarded(toy.Net()) as guarded:
        for _ in guarded.batches(DataLoader(ROWS, num_workers=1)):
            assert len(set(multiprocessing.active_children()) - others) == 1
            break
        assert not set(multiprocessing.active_children()) - others


def test_a_loop_may_go_on_after_an_error_of_its_loader():
    with Guarded(toy.Net()) as guarded:
        batches = guarded.batches(map(int, "1x3"))
        assert next(batches) == 1
        with pytest.raises(ValueError, match="invalid literal"):
            next(batches)
        assert list(batches) == [3]


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.in_ci(engine=["ddp"])
def test_a_loop_that_skips_by_itself_ends_on_the_weights_of_one_unbroken_process(engine):
    def case():
        _, saved = train(engine, iter, ROWS, [], stop=3, saves_first=False)
        _, saved = train(engine, without_the_first(3), ROWS, saved, stop=5, saves_first=False)
        return train(engine, without_the_first(8), ROWS, saved, stop=None, saves_first=False)[0]

    toy.assert_same(ranks.run(case), reference(ROWS))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_it_gets_the_order_and_the_random_numbers_of_an_unbroken_run_from_every_step(kind, caplog):
    def run_from(done, state=None):
        def skipping(batches):
            for row in without_the_first(done)(batches):
                seen.append((row, torch.rand(()).item()))
                yield row

        seen = []
        _, states = run(state, skipping, kind(ROWS, batch_size=None, shuffle=True))
        return seen, states

    unbroken, states = run_from(0)
    for done, state in enumerate(states, 1):
        assert run_from(done, state)[0] == unbroken[done:]
    assert "as if it skipped by itself" in caplog.text


@pytest.mark.parametrize("done", [1, 5, 11])
def test_a_second_skip_in_declared_data_is_refused_only_if_that_cannot_be_read_again(done):
    _, states = run(stop=done)
    assert run(states[-1], without_the_first(done), same_data=True)[0] == list(ROWS[done:])
    _, states = run(loader=iter(ROWS), stop=done)
    with pytest.raises(ConfigurationError, match=f"left out the {done} batches.* as if it skipped by itself"):
        run(states[-1], without_the_first(done), iter(ROWS), same_data=True)


def test_a_loop_that_counts_through_the_epochs_ends_on_the_weights_of_one_unbroken_process():
    def two_epochs(saved, done):
        """Returns the rows, the weights, and a checkpoint from each step."""
        torch.manual_seed(done)
        model, optimizer = engines.wrap("ddp", toy.Net())
        loader = DataLoader(ROWS, batch_size=None, shuffle=True)
        rows = []
        saves = []
        with Guarded(model, optimizer) as guarded:
            owners = [model, optimizer, guarded]
            for owner, state in zip(owners, saved, strict=False):
                owner.load_state_dict(state)
            epochs = itertools.chain.from_iterable(guarded.batches(loader, epoch=each) for each in range(2))
            for row in without_the_first(done)(epochs):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row))
                guarded.step()
                rows.append(row)
                saves.append(copy.deepcopy([owner.state_dict() for owner in owners]))
        return rows, engines.full_weights(model), saves

    def case():
        unbroken, _, saves = two_epochs([], 0)
        rows, weights, _ = two_epochs(saves[len(ROWS) - 1], len(ROWS))
        assert rows == unbroken[len(ROWS) :]
        return unbroken, weights

    results = ranks.run(case)
    toy.assert_same([weights for _, weights in results], reference(results[0][0]))


def test_a_validation_pass_may_follow_an_epoch_that_the_skip_has_emptied():
    _, states = run()
    with Guarded(toy.Net()) as guarded:
        guarded.load_state_dict(states[-1])
        assert list(guarded.batches(ROWS, epoch=0)) == []
        assert list(guarded.batches(range(4))) == [0, 1, 2, 3]


def accumulate_by_index(engine, size, saved, stop=None, first=0, is_flagged=True):
    """The loop finds its last, perhaps short step by `enumerate`. Returns the weights and a checkpoint."""
    model, optimizer = engines.wrap(engine, toy.Net())
    with Guarded(model, optimizer) as guarded:
        owners = [model, optimizer, guarded]
        for owner, state in zip(owners, saved, strict=False):
            owner.load_state_dict(state)
        for count, row in enumerate(guarded.batches(ROWS, epoch=0), first + 1):
            is_last = count % size == 0 or count == len(ROWS)
            accumulate = is_flagged and not is_last
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row), accumulate=accumulate)
            if is_last:
                guarded.step()
            if count == stop:
                return None, copy.deepcopy([owner.state_dict() for owner in owners])
    return engines.full_weights(model), None


def reference_of_steps(steps):
    model = toy.Net()
    optimizer = toy.sgd(model.parameters())
    for rows in steps:
        for row, of_rank in itertools.product(rows, range(2)):
            batch = toy.batch(row, of_rank)
            (toy.error(model(batch), batch) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.named_parameters())


# A step's size, the batch after which the loop saves, its first index on the resume, the steps that it then
# makes, and what the log says.
ACCUMULATING = {
    "whole steps": (4, 4, 0, [ROWS[4:8], ROWS[8:]], ""),
    "a short last step": (5, 5, 0, [ROWS[5:10], [10, 11, 0, 1, 2], [3, 4]], "as were skipped"),
    "only a short last step": (7, 7, 0, [[7, 8, 9, 10, 11, 0, 1], ROWS[2:7]], "as were skipped"),
    "a short last step that is found": (5, 5, 5, [ROWS[5:10], ROWS[10:]], ""),
    "saved within a step": (4, 6, 0, [ROWS[:4], ROWS[4:8], ROWS[8:]], NOT_SKIPPED),
}


@pytest.mark.parametrize("kind", ACCUMULATING)
@pytest.mark.parametrize("is_flagged", [True, False])
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.in_ci(engine=["ddp"])
def test_every_row_of_a_loop_that_accumulates_reaches_the_weights(kind, engine, is_flagged, caplog):
    size, stop, first, steps, said = ACCUMULATING[kind]

    def case():
        _, saved = accumulate_by_index(engine, size, [], stop, is_flagged=is_flagged)
        weights, _ = accumulate_by_index(engine, size, saved, first=first, is_flagged=is_flagged)
        return weights, caplog.text

    results = ranks.run(case)
    toy.assert_same([weights for weights, _ in results], reference_of_steps([ROWS[:size], *steps]))
    assert said in results[0][1]
    assert bool(results[0][1]) == bool(said)


class KeepingItsPlace:
    place = 0

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        while self.place < len(ROWS):
            self.place += 1
            yield self.place - 1
        self.place = 0


@pytest.mark.parametrize("build", [lambda: ROWS, KeepingItsPlace], ids=["indexed", "keeping its place"])
def test_steps_that_grow_after_the_save_leave_no_row_out_of_this_epoch_or_the_next(build):
    _, states = run(loader=build(), stop=3)
    model = toy.Net()
    loader = build()
    rows = []
    with Guarded(model, exact_resume={"same_data": True}) as guarded:
        guarded.load_state_dict(states[-1])
        for count, row in enumerate(guarded.batches(loader, epoch=0), 1):
            is_last = row in (3, 8) or count == len(loader)
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row), accumulate=not is_last)
            rows.append(row)
        assert is_last
        assert rows == [*ROWS[3:], *ROWS[:3]]
        assert list(guarded.batches(loader, epoch=1)) == list(ROWS)


def test_a_declared_loop_may_carry_a_step_into_the_next_epoch(caplog):
    _, states = run(stop=5)
    model = toy.Net()
    rows = []
    with Guarded(model) as guarded:
        guarded.load_state_dict(states[-1])
        for row in guarded.batches(ROWS, epoch=0, done_when_saved=True):
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row), accumulate=row != 9)
            rows.append(row)
    assert rows == list(ROWS[5:])
    assert not caplog.text


def test_a_loop_that_has_carried_a_step_before_ends_on_the_weights_of_one_unbroken_process(caplog):
    rows = [*ROWS] * 3
    size = 5

    def until(stop, count, saved):
        model, optimizer = engines.wrap("ddp", toy.Net())
        with Guarded(model, optimizer) as guarded:
            owners = [model, optimizer, guarded]
            for owner, state in zip(owners, saved, strict=False):
                owner.load_state_dict(state)
            for epoch in range(count // len(ROWS), 3):
                for row in guarded.batches(ROWS, epoch=epoch):
                    count += 1
                    is_last = count % size == 0
                    guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row), accumulate=not is_last)
                    if is_last:
                        guarded.step()
                    if count == stop:
                        return engines.full_weights(model), copy.deepcopy([o.state_dict() for o in owners])

    def case():
        _, saved = until(15, 0, [])
        _, saved = until(20, 15, saved)
        return until(30, 20, saved)[0], caplog.text

    results = ranks.run(case)
    steps = [rows[start : start + size] for start in range(0, 30, size)]
    toy.assert_same([weights for weights, _ in results], reference_of_steps(steps))
    assert not results[0][1]


@pytest.mark.current
def test_deepspeed_tells_by_its_own_count_whether_a_save_is_within_a_step():
    def case():
        model, _ = engines.wrap("zero2", toy.Net(), accumulate=5)
        states = []
        with Guarded(model) as guarded:
            for row in guarded.batches(ROWS, epoch=0):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(row))
                guarded.step()
                states.append(guarded.state_dict())
        return [run(states[done - 1])[0] for done in (4, 5, 6)]

    assert ranks.run(case, 1) == [[list(ROWS), list(ROWS[5:]), list(ROWS)]]


@pytest.mark.parametrize(
    ("rejected", "is_declared", "first"), [({4, 5, 6}, False, 3), ({3, 4}, False, 1), ({3, 4, 5}, True, 3)]
)
def test_a_filter_that_first_rejects_after_the_resume_loses_no_batch(rejected, is_declared, first):
    _, states = run(stop=3)
    rows, _ = run(states[-1], without(*rejected), done_when_saved=is_declared)
    assert rows == [row for row in ROWS[first:] if row not in rejected]
