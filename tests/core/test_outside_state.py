"""State outside the model ends as an unbroken run leaves it, also if only later steps read it."""

import weakref
from collections import deque
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

import keepstep
from keepstep.loop import Guarded
from support import toy
from support.outside_state import STATES, History, Queue, Ring, Shortage, allocate_too_much

STEPS = 8


def train(model, loss, window=1, fault=None, before_batch=lambda step: None, **options):
    """With no `fault`, keepstep is left out."""
    optimizer = toy.sgd(model.parameters())
    with Guarded(model, optimizer, auto_microbatch=options or True) if fault else nullcontext() as guarded:
        for step in range(STEPS):
            before_batch(step)
            is_last = (step + 1) % window == 0
            if fault:
                fault.now = step
                guarded.backward(loss, toy.batch(step), accumulate=not is_last)
            else:
                loss(toy.batch(step)).backward()
            if is_last and fault:
                guarded.step()
            elif is_last:
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict()


def steered(kind, fault=None, window=1):
    """The state sets the next batch's loss weight, so nothing in its own batch shows it."""
    model = toy.Net(fault)
    state = kind()
    settings = {}

    def loss(x):
        state.update(x)
        return toy.error(model(x), x) * settings["weight"]

    weights = train(model, loss, window, fault, lambda _: settings.update(weight=1 + state.read() / 10))
    return weights, state.read()


@pytest.mark.parametrize("kind", STATES)
@pytest.mark.parametrize(("step", "window"), [(0, 1), (1, 1), (4, 1), (5, 3)])
@pytest.mark.parametrize("place", ["forward", "backward"])
def test_a_redo_changes_it_once(kind, step, window, place):
    fault = Shortage(place, step, ranks=(0,))
    torch.testing.assert_close(steered(kind, fault, window), steered(kind, None, window), rtol=0, atol=0)
    assert fault.fired


@pytest.mark.parametrize("kind", STATES)
@pytest.mark.parametrize("step", [0, 4])
def test_state_that_moves_its_own_batchs_loss_is_put_back_too(kind, step):
    def run(fault):
        model = toy.Net(fault)
        state = kind()

        def loss(x):
            state.update(x)
            return toy.error(model(x), x) * (1 + state.read() / 10)

        return train(model, loss, fault=fault)

    torch.testing.assert_close(run(Shortage("backward", step, ranks=(0,))), run(None), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [Ring, History])
def test_an_injected_failure_puts_back_tensors_and_the_counts_beside_them(kind):
    found = steered(kind, toy.Fault("backward", 4, ranks=(0,)))
    torch.testing.assert_close(found, steered(kind), rtol=0, atol=0)


def test_the_count_that_injects_a_failure_runs_on():
    model = toy.Net()
    calls = []

    def loss(x):
        calls.append(float(x.sum()))
        if len(calls) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
        return toy.error(model(x), x)

    torch.testing.assert_close(train(model, loss, fault=toy.Fault()), toy.reference(STEPS, 1))
    assert calls.count(calls[2]) == 2


def test_that_count_runs_on_beside_a_tensor_that_is_put_back():
    model = toy.Net()
    notes = {"calls": 0, "total": torch.zeros(())}

    def note(_, inputs):
        notes["total"] += inputs[0].sum()
        notes["calls"] += 1
        if notes["calls"] == 3:
            raise torch.OutOfMemoryError("CUDA out of memory. (injected)")

    model.register_forward_pre_hook(note)
    train(model, lambda x: toy.error(model(x), x), fault=toy.Fault())
    assert notes["total"] == sum(toy.batch(step).sum() for step in range(STEPS))


def test_set_up_that_the_failed_attempt_has_done_is_not_done_again():
    def run(fault):
        model = toy.Net(fault)
        notes = {"has_hook": False}

        def loss(x):
            if not notes["has_hook"]:
                model.head.weight.register_hook(lambda gradient: gradient / 2)
                notes["has_hook"] = True
            return toy.error(model(x), x)

        return train(model, loss, fault=fault)

    torch.testing.assert_close(run(Shortage("backward", 0, ranks=(0,))), run(None), rtol=0, atol=0)


def test_a_note_that_work_is_done_for_this_step_goes_back_with_that_work():
    def run(fault):
        model = toy.Net(fault)
        model.register_buffer("total", torch.zeros(()))
        notes = {}

        def loss(x):
            if notes.get("done") != notes["step"]:
                model.total += x.sum()
                notes["done"] = notes["step"]
            return toy.error(model(x), x)

        return train(model, loss, fault=fault, before_batch=lambda step: notes.update(step=step))

    torch.testing.assert_close(run(Shortage("backward", 5, ranks=(0,))), run(None), rtol=0, atol=0)


class Budget:
    """Fails in the allocator while more than so many rows of blocks' activations are alive."""

    def __init__(self, model, rows):
        live = weakref.WeakKeyDictionary()

        def allocate(_, inputs):
            live[inputs[0].untyped_storage()] = len(inputs[0])
            if sum(live.values()) > rows:
                allocate_too_much()

        for block in model.blocks:
            block.down.register_forward_pre_hook(allocate)


def recomputed(state, fault):
    model = toy.Net()
    model.blocks[0].up.register_forward_hook(lambda _, __, output: state.update(output.detach()))
    if fault:
        Budget(model, 2 * toy.BATCH)
    weights = train(model, lambda x: toy.error(model(x), x), fault=fault)
    return weights, state.read()


@pytest.mark.parametrize("kind", STATES)
def test_a_recomputed_block_changes_it_once(kind, caplog):
    torch.testing.assert_close(recomputed(kind(), toy.Fault()), recomputed(kind(), None), rtol=0, atol=0)
    assert "blocks recomputed" in caplog.text


@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("kind", [Shortage, toy.Fault])
def test_auxiliary_losses_that_the_layers_collect_in_a_list(kind, place):
    def run(fault):
        model = toy.Net(fault)
        terms = []
        for block in model.blocks:
            block.up.register_forward_hook(lambda _, __, output: terms.append(output.square().mean()))

        def loss(x):
            total = toy.error(model(x), x) + sum(terms)
            terms.clear()
            return total

        return train(model, loss, fault=fault)

    found = run(kind(place, 2, ranks=(0,), times=2))
    torch.testing.assert_close(found, run(None))


def split(update, has_limit=True):
    model = toy.Net()

    def loss(x):
        update(x)
        if has_limit and len(x) > toy.BATCH // 2:
            allocate_too_much()
        return toy.error(model(x), x)

    return train(model, loss, fault=toy.Fault(), weight="samples")


def test_the_parts_of_a_batch_add_up_to_its_totals_and_rows():
    totals = {"rows": 0, "sum": 0.0, "firsts": []}

    def update(x):
        totals["rows"] += len(x)
        totals["sum"] += x.sum().item()
        totals["firsts"] += x[:, 0].tolist()

    torch.testing.assert_close(split(update), toy.reference(STEPS, 1))
    rows = torch.cat([toy.batch(step) for step in range(STEPS)])
    assert totals == {
        "rows": len(rows),
        "sum": pytest.approx(rows.sum().item()),
        "firsts": rows[:, 0].tolist(),
    }


@pytest.mark.parametrize("kind", [each for each in STATES if each not in (History, Queue)])
def test_a_split_leaves_it_as_the_whole_batch_would(kind):
    state = kind()
    split(state.update, has_limit=False)
    expected = state.read()
    state = kind()
    split(state.update)
    assert state.read() == pytest.approx(expected)


class Meter:
    def __init__(self):
        self.total = 0.0
        self.count = 0
        self.mean = 0.0
        self.latest = deque(maxlen=100)

    def update(self, x):
        self.total += x.square().mean().item() * len(x)
        self.count += len(x)
        self.mean = self.total / self.count
        self.latest.append(len(x))


def test_an_object_that_cannot_be_joined_sees_each_part_once_and_no_probe():
    meter = Meter()
    torch.testing.assert_close(split(meter.update), toy.reference(STEPS, 1))
    rows = torch.cat([toy.batch(step) for step in range(STEPS)])
    assert meter.mean == pytest.approx(rows.square().mean().item())
    assert list(meter.latest) == [toy.BATCH // 2] * 2 * STEPS


def test_records_that_each_part_adds_do_not_stop_a_split():
    rows = []
    by_key = {}

    def update(x):
        rows.append({"samples": len(x)})
        by_key.update(dict.fromkeys(x[:, 0].tolist(), 1))

    torch.testing.assert_close(split(update), toy.reference(STEPS, 1))
    assert sum(each["samples"] for each in rows) == STEPS * toy.BATCH
    assert list(by_key) == torch.cat([toy.batch(step) for step in range(STEPS)])[:, 0].tolist()


def test_a_total_that_is_added_to_in_place_stays_the_same_tensor():
    def train_with(total):
        split(lambda x: total.add_(x.sum()))

    train_with(total := torch.zeros(()))
    torch.testing.assert_close(total, sum(toy.batch(step).sum() for step in range(STEPS)))


def test_a_replay_leaves_what_only_an_earlier_batch_has_changed():
    def run(fault):
        model = toy.Net(fault)
        history = []

        def loss(x):
            if x.equal(toy.batch(2)):
                history.append(x.sum().item())
            return toy.error(model(x), x)

        return train(model, loss, 2, fault), history

    torch.testing.assert_close(run(Shortage("backward", 3, ranks=(0,))), run(None))


@pytest.mark.parametrize("is_on_the_model", [True, False])
def test_a_count_to_which_some_parts_add_nothing(is_on_the_model):
    model = toy.Net()
    holder = model if is_on_the_model else Ring()
    holder.hits = 0

    def evaluate(x):
        if len(x) > toy.BATCH // 2:
            allocate_too_much()
        holder.hits += int((x[:, 0] > 4).sum())

    with Guarded(model) as guarded:
        guarded.evaluate(evaluate, torch.arange(8.0)[:, None])
    assert holder.hits == 3


def test_an_evaluation_counts_each_row_once():
    model = toy.Net()
    seen = {"rows": 0, "outputs": []}

    def evaluate(x):
        seen["rows"] += len(x)
        if len(x) > toy.BATCH // 2:
            allocate_too_much()
        seen["outputs"] += model(x)[:, 0].tolist()

    with Guarded(model) as guarded, torch.no_grad():
        for step in range(3):
            guarded.evaluate(evaluate, toy.batch(step))
        expected = model(torch.cat([toy.batch(step) for step in range(3)]))[:, 0].tolist()
    assert seen == {"rows": 3 * toy.BATCH, "outputs": pytest.approx(expected, abs=1e-6)}


class Large(nn.Module):
    """A model whose helper has tensors that are too large to be copied for every batch."""

    def __init__(self, fault, update):
        super().__init__()
        self.net = toy.Net(fault)
        self.helper = Ring()
        self.helper.bank = torch.zeros(2**20)
        self.update = update

    def forward(self, x):
        self.update(self.helper, x)
        return toy.error(self.net(x), x)


def add_in_place(helper, x):
    helper.bank += x.sum()


def add_anew(helper, x):
    helper.bank = helper.bank + x.sum()


def overwrite(helper, x):
    helper.bank = x.sum().repeat(2**20)


def large(update, fault):
    model = Large(fault, update)
    return train(model, model, fault=fault), model.helper.bank


@pytest.mark.parametrize("update", [add_in_place, overwrite])
def test_a_large_tensor(update):
    found = large(update, Shortage("backward", 4, ranks=(0,)))
    torch.testing.assert_close(found, large(update, None), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("update", "step", "problem"),
    [(add_in_place, 0, "helper.bank was changed in place"), (add_anew, 4, "reads and replaces helper.bank")],
)
def test_a_large_tensor_of_which_there_is_no_copy(update, step, problem):
    with pytest.raises(keepstep.BatchError, match=problem):
        large(update, Shortage("backward", step, ranks=(0,)))


@pytest.mark.parametrize("is_on_the_model", [True, False])
@pytest.mark.parametrize("is_replaced", [True, False])
@pytest.mark.parametrize("place", ["nowhere", "backward"])
@pytest.mark.parametrize("collection", [list, partial(deque, maxlen=1)])
@pytest.mark.parametrize("item", [lambda x: x, lambda x: ("name", x), lambda x: {"features": x}])
def test_features_that_the_step_drops_are_freed_at_once_and_stop_no_redo(
    is_on_the_model, is_replaced, place, collection, item
):
    model = toy.Net(fault := Shortage(place, 4, ranks=(0,)))
    holder = model if is_on_the_model else Ring()
    holder.features = collection()
    alive = weakref.WeakSet()

    def collect(*_):
        if is_replaced:
            holder.features = collection()
        else:
            holder.features.clear()
        assert not alive or place != "nowhere"
        features = torch.ones(2**13)
        holder.features.append(item(features))
        alive.add(features.untyped_storage())

    model.register_forward_pre_hook(collect)
    found = train(model, lambda x: toy.error(model(x), x), fault=fault)
    torch.testing.assert_close(found, toy.reference(STEPS, 1))
    assert fault.fired == (place != "nowhere")


@pytest.mark.parametrize("window", [1, 3])
def test_a_queue_of_large_tensors_gets_its_oldest_back(window):
    def run(fault):
        model = toy.Net(fault)
        model.queue = deque([torch.ones(2**13)], maxlen=2)

        def loss(x):
            weight = model.queue[0].mean()
            model.queue.append(x.square().mean().repeat(2**13))
            return toy.error(model(x), x) * weight

        return train(model, loss, window, fault)

    torch.testing.assert_close(run(Shortage("backward", 5, ranks=(0,))), run(None), rtol=0, atol=0)


def test_large_outputs_of_a_windows_earlier_batches_stay_in_their_list():
    def run(fault):
        model = toy.Net(fault)
        model.outputs = []

        def loss(x):
            model.outputs.append({"features": x.sum().repeat(2**13)})
            return toy.error(model(x), x)

        return train(model, loss, 4, fault), model.outputs

    torch.testing.assert_close(run(Shortage("backward", 6, ranks=(0,))), run(None), rtol=0, atol=0)


def test_a_large_tensor_that_the_step_has_read_and_dropped_stops_a_redo():
    model = toy.Net(fault := Shortage("backward", 4, ranks=(0,)))
    model.bank = [torch.ones(2**13)]

    def loss(x):
        model.bank.append(0.5 * model.bank.pop() + x.sum())
        return toy.error(model(x), x)

    with pytest.raises(keepstep.BatchError, match="reads and drops a large tensor in bank"):
        train(model, loss, fault=fault)
