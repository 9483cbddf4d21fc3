"""State outside the model ends as an unbroken run leaves it, also if only later steps read it."""

import weakref
from collections import deque
from functools import partial

import pytest
import torch
from torch import nn

import keepstep
from support import toy
from support.outside_state import (
    STATES,
    STEPS,
    GlobalCount,
    History,
    Ring,
    Shortage,
    allocate_too_much,
    steered,
    train,
)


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


def test_a_real_failure_that_the_step_raises_anew_is_no_tests():
    class Wrapped(Shortage):
        def visit(self, place, block=None):
            try:
                super().visit(place, block)
            except RuntimeError as error:
                raise torch.OutOfMemoryError(f"in block {block}") from error

    found = steered(GlobalCount, Wrapped("backward", 4, ranks=(0,)))
    torch.testing.assert_close(found, steered(GlobalCount), rtol=0, atol=0)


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
