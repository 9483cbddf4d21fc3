"""A batch or a loop's variable may be of any class, and may outlive its turn."""

import collections
import types

import numpy as np
import pytest
import torch

from keepstep import BatchError
from keepstep._containers import arrays
from keepstep._step.state.batch.snapshot import BatchSnapshot
from keepstep.loop import Guarded
from support import toy


def test_a_retry_gets_the_users_own_object_as_it_arrived():
    holder = types.SimpleNamespace(count=1, layers=[{"keys": torch.ones(2)}])
    layers = holder.layers
    kept = BatchSnapshot({"cache": holder}, copies=True)
    kept.take()
    holder.count += 1
    holder.extra = None
    layers[0]["keys"].mul_(3)
    layers.append(layers.pop()["keys"])
    assert kept.take()["cache"] is holder and holder.layers is layers
    assert vars(holder).keys() == {"count", "layers"}
    assert holder.count == 1 and layers[0]["keys"].tolist() == [1, 1]


def test_a_replay_after_its_turn_leaves_the_users_object_alone():
    holder = types.SimpleNamespace(state=torch.zeros(2))
    kept = BatchSnapshot(holder, copies=True)
    kept.release()
    holder.state = "moved on"
    replayed = kept.take()
    assert replayed is not holder and replayed.state.tolist() == [0, 0]
    assert holder.state == "moved on"


def sharing(features):
    """The last of three batches that hold the same tensor, after its first pass."""
    for _ in range(3):
        kept = BatchSnapshot(types.SimpleNamespace(features=features, rows=torch.arange(3)), copies=True)
    kept.take()
    return kept


def test_a_large_tensor_that_all_batches_share_is_copied_only_for_the_first():
    features = torch.zeros(2**20)
    kept = sharing(features)
    assert kept.take().features is features


@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.numpy, lambda each: each.data])
def test_a_write_to_a_shared_tensor_is_undone_or_refused(view):
    small = torch.zeros(99)
    large = torch.zeros(2**20)
    with_small = sharing(small)
    with_large = sharing(large)
    view(small)[5] = view(large)[5] = 1
    assert not with_small.take().features.any()
    with pytest.raises(BatchError, match="a tensor in the batch's SimpleNamespace was changed in place"):
        with_large.take()


def test_a_write_to_a_tensor_that_is_too_large_to_copy_is_refused(monkeypatch):
    monkeypatch.setattr(arrays, "_HUGE_BYTES", 8)
    kept = BatchSnapshot(types.SimpleNamespace(features=torch.zeros(9)), copies=True)
    kept.take().features.add_(1)
    with pytest.raises(BatchError, match="was changed in place"):
        kept.take()


class Slotted:
    __slots__ = ("extra", "fields")


@pytest.mark.parametrize("is_over", [False, True])
def test_slots_and_the_containers_of_collections_are_put_back(is_over):
    holder = Slotted()
    holder.fields = collections.defaultdict(list, x=[torch.ones(2)])
    kept = BatchSnapshot(holder, copies=True)
    kept.take()
    holder.extra = holder.fields.pop("x").pop().mul_(3)
    if is_over:
        kept.release()
    again = kept.take()
    assert not hasattr(again, "extra") and again.fields["other"] == []
    assert again.fields["x"][0].tolist() == [1, 1]


@pytest.mark.parametrize("is_over", [False, True])
def test_a_cache_that_arrived_empty_is_empty_again(is_over):
    kept = BatchSnapshot({"cache": types.SimpleNamespace(layers=[])}, copies=True)
    kept.take()["cache"].layers.append((torch.ones(2), torch.ones(2)))
    if is_over:
        kept.release()
    assert kept.take()["cache"].layers == []


@pytest.mark.parametrize("window", [1, 3])
def test_state_that_a_batch_carries_on_moves_once(window):
    def carrying():
        holder = types.SimpleNamespace(state=torch.zeros(toy.WIDTH))
        return lambda step, _=None: (toy.batch(step), holder)

    def loss(model, batch):
        x, holder = batch
        output = model(x + holder.state)
        holder.state = holder.state + 0.1
        return toy.error(output, x)

    fault = toy.Fault("backward", 2, ranks=(0,))
    model = toy.Net(fault)
    data = carrying()
    with Guarded(model, toy.sgd(model.parameters())) as guarded:
        for fault.now in range(6):
            accumulate = (fault.now + 1) % window > 0
            guarded.backward(
                lambda batch: loss(model, batch) / window, data(fault.now), accumulate=accumulate
            )
            if not accumulate:
                guarded.step()
    assert fault.fired
    expected = toy.reference(6, world=1, loss=loss, data=carrying(), accumulate=window)
    toy.assert_same([dict(model.named_parameters())], expected)


def test_a_loops_earlier_variables_may_be_closed_files_or_hold_cycles(tmp_path):
    model = toy.Net()
    with Guarded(model, toy.sgd(model.parameters())) as guarded:
        for step in range(3):
            np.savez(tmp_path / f"{step}.npz", x=toy.batch(step).numpy())
            tree = {"weight": torch.ones(())}
            tree["root"] = tree
            with np.load(tmp_path / f"{step}.npz") as shard:

                def loss(_):
                    x = torch.from_numpy(shard["x"])
                    return tree["weight"] * toy.error(model(x), x)  # noqa: B023

                guarded.backward(loss, None)
            guarded.step()
    toy.assert_same([dict(model.named_parameters())], toy.reference(3, world=1))
