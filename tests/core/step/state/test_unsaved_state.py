"""State of which no batch makes a copy: a step may overwrite it, and is refused if it builds on it."""

import argparse
import io
import itertools
import time
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from tqdm import tqdm

import keepstep
from support import toy
from support.outside_state import Shortage, allocate_too_much, steered, train


class LargeArray:
    def __init__(self, step):
        self.table = np.zeros(2**18)
        self.step = step

    def update(self, value):
        self.table[7] = self.step(self.table[7], value.mean().item())

    def read(self):
        return float(self.table[7])


class LongDict(LargeArray):
    def __init__(self, step):
        self.table = dict.fromkeys(range(5000), 0.0)
        self.step = step


class LongList(LargeArray):
    def __init__(self, step):
        self.table = [0.0] * 5000
        self.step = step


class DictOfAnotherKind(LargeArray):
    class Settings(dict):
        pass

    def __init__(self, step):
        self.table = self.Settings({7: 0.0})
        self.step = step


class LargeTensorsData(LargeArray):
    def __init__(self, step):
        self.table = torch.zeros(2**20)
        self.step = step

    def update(self, value):
        self.table.data[7] = self.step(self.table[7], value.mean())


class ManyTensors(LargeArray):
    """As an average of each weight is kept."""

    def __init__(self, step):
        self.table = {index: torch.zeros(()) for index in range(100)}
        self.step = step

    def update(self, value):
        self.table[7].copy_(self.step(self.table[7], value.mean()))


class Teacher:
    def __init__(self, step):
        self.table = nn.Sequential(nn.Linear(1, 1, bias=False))
        nn.init.zeros_(self.table[0].weight)
        self.step = step

    def update(self, value):
        for weight in self.table.parameters():
            weight.data.copy_(self.step(weight.data, value.mean()))

    def read(self):
        return self.table[0].weight.item()


@dataclass(slots=True)
class Slots:
    step: object
    table: float = 0.0

    def update(self, value):
        self.table = self.step(self.table, value.mean().item())

    def read(self):
        return self.table


class SlotsWithATensor(Slots):
    __slots__ = ()

    def update(self, value):
        self.table = self.step(self.table, value.mean())

    def read(self):
        return float(self.table)


KINDS = [LargeArray, LongDict, LongList, DictOfAnotherKind, LargeTensorsData, ManyTensors, Teacher]
KINDS += [Slots, SlotsWithATensor]


def adding(old, new):
    return old + new


def overwriting(old, new):
    return new


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("step", "window"), [(0, 1), (4, 1), (5, 3)])
def test_a_step_that_builds_on_it_is_refused(kind, step, window):
    with pytest.raises(keepstep.BatchError, match=r"each run changes (a weight of )?\w+.table anew"):
        steered(partial(kind, adding), Shortage("backward", step, ranks=(0,)), window)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("step", "window"), [(0, 1), (4, 1), (5, 3)])
@pytest.mark.parametrize("is_written_first", [True, False])
def test_a_step_that_overwrites_it_is_redone(kind, step, window, is_written_first):
    def run(fault):
        model = toy.Net(fault)
        state = kind(overwriting)
        settings = {}

        def loss(x):
            if is_written_first:
                state.update(x)
            error = toy.error(model(x), x)
            state.update(x)
            return error * settings["weight"]

        return train(model, loss, window, fault, lambda _: settings.update(weight=1 + state.read()))

    torch.testing.assert_close(run(Shortage("forward", step, ranks=(0,))), run(None), rtol=0, atol=0)


def test_a_large_array_is_checked_after_an_injected_failure_too():
    with pytest.raises(keepstep.BatchError, match=r"each run changes state\.table anew"):
        steered(partial(LargeArray, adding), toy.Fault("backward", 4, ranks=(0,)))


def counting():
    yield from range(100)


@pytest.mark.parametrize("make", [itertools.count, counting, lambda: iter(range(100))])
@pytest.mark.parametrize("is_on_the_model", [True, False])
def test_a_step_that_takes_from_an_iterator_is_refused(make, is_on_the_model):
    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    tasks = model.tasks = make()
    chosen = {}

    def loss(x):
        chosen["next"] = next(model.tasks if is_on_the_model else tasks)
        return toy.error(model(x), x)

    original = tasks
    with pytest.raises(keepstep.BatchError, match=r"each run changes the iterator \S*tasks anew"):
        train(model, loss, fault=fault)
    assert tasks is original
    assert model.tasks is original


def test_an_iterator_from_which_the_failed_batch_takes_nothing():
    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    tasks = itertools.count()

    def loss(x):
        if fault.now == 6:
            next(tasks)
        return toy.error(model(x), x)

    torch.testing.assert_close(train(model, loss, fault=fault), toy.reference(8, 1))
    assert repr(tasks) == "count(1)"


def test_an_iterator_of_the_users_own_is_put_back():
    class Tasks:
        def __init__(self):
            self.taken = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.taken += 1
            return self.taken

    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    tasks = Tasks()
    train(model, lambda x: toy.error(model(x), x) * next(tasks), fault=fault)
    assert tasks.taken == 8


def test_an_iterator_that_injects_the_failure_runs_on():
    model = toy.Net()
    calls = itertools.count()

    def loss(x):
        if next(calls) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
        return toy.error(model(x), x)

    torch.testing.assert_close(train(model, loss, fault=toy.Fault()), toy.reference(8, 1))


@pytest.mark.parametrize("length", [0, 100, 5000])
def test_logs_of_times_stop_no_redo(length):
    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    records = [{"time": 0.0} for _ in range(length)]
    timer = argparse.Namespace(total=0.0, latest=np.zeros(4))

    def loss(x):
        records.append({"time": time.perf_counter()})
        timer.total += time.perf_counter()
        timer.latest[0] += time.perf_counter()
        return toy.error(model(x), x)

    torch.testing.assert_close(train(model, loss, fault=fault), toy.reference(8, 1))
    assert len(records) == length + 8


def test_a_stashed_output_is_not_kept_alive_in_the_redo():
    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    alive = weakref.WeakSet()

    def loss(x):
        model.outputs = DictOfAnotherKind.Settings(logits=torch.ones(2**13))
        assert not alive
        alive.add(model.outputs["logits"].untyped_storage())
        return toy.error(model(x), x)

    torch.testing.assert_close(train(model, loss, fault=fault), toy.reference(8, 1))


@pytest.mark.parametrize("record", [torch.clone, Tensor.numpy, lambda row: {"row": row.tolist()}])
def test_a_long_dict_whose_records_are_made_anew(record):
    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    table = dict.fromkeys(range(5000))

    def loss(x):
        table[fault.now] = record(x[0])
        return toy.error(model(x), x)

    torch.testing.assert_close(train(model, loss, fault=fault), toy.reference(8, 1))
    torch.testing.assert_close(table[4], record(toy.batch(4)[0]))


def test_a_progress_bar_beside_a_meter_with_the_same_attribute():
    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    bar = tqdm(file=io.StringIO())
    meter = argparse.Namespace(n=0)
    batches = iter(toy.loader(8))

    def loss(x):
        meter.n += len(batches)
        bar.update()
        return toy.error(model(x), x)

    with bar:
        torch.testing.assert_close(train(model, loss, fault=fault), toy.reference(8, 1))
    assert meter.n == 8 * 8


def test_a_remedy_that_comes_between_the_two_redos_may_write_other_values(tmp_path):
    model = toy.Net()
    table = np.zeros(2**18)
    runs = tmp_path / "runs"  # No retry puts a file back.
    runs.write_text("")

    def loss(x):
        if len(x) == toy.BATCH and torch.is_grad_enabled():
            runs.write_text(runs.read_text() + "x")
            if len(runs.read_text()) != 2:
                allocate_too_much()
        table[0] = len(x)
        return toy.error(model(x), x)

    with pytest.warns(UserWarning, match="only its parts' values of: table"):
        found = train(model, loss, fault=toy.Fault(), weight="samples")
    torch.testing.assert_close(found, toy.reference(8, 1))


def test_a_module_whose_weights_are_not_made_yet():
    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    spare = nn.LazyLinear(2)

    def loss(x):
        return toy.error(model(x), x) * spare.out_features / 2

    torch.testing.assert_close(train(model, loss, fault=fault), toy.reference(8, 1))


def test_a_large_tensor_whose_values_only_change_places():
    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    order = torch.arange(2.0**20)

    def loss(x):
        order.data.copy_(order.roll(1))
        return toy.error(model(x), x)

    with pytest.raises(keepstep.BatchError, match="each run changes order anew"):
        train(model, loss, fault=fault)


@pytest.mark.parametrize("collection", [list, tuple, lambda items: dict(enumerate(items))])
def test_an_iterator_in_a_collection_is_refused(collection):
    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    tasks = collection([itertools.count()])

    def loss(x):
        next(tasks[0])
        return toy.error(model(x), x)

    with pytest.raises(keepstep.BatchError, match="may take from an iterator in tasks"):
        train(model, loss, fault=fault)
