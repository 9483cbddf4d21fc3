"""What the snapshots cost a healthy run, and what they notice."""

import torch
from torch.optim.lr_scheduler import StepLR

from keepstep._step.state import saver
from keepstep._step.state.values import arrays
from keepstep._step.state.values.collections import SavedCollection
from keepstep._step.state.values.variables import holding
from keepstep.loop import Guarded
from support import toy

STEPS = 3


def record_calls(monkeypatch, module, name):
    """Returns a list that gains the arguments of each call."""
    calls = []
    original = getattr(module, name)

    def recording(*arguments):
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(module, name, recording)
    return calls


def test_a_training_loop_searches_once_for_optimizers_and_schedulers(monkeypatch):
    searches = record_calls(monkeypatch, saver, "instances_of_any")
    model = toy.Net()
    optimizer = toy.sgd(model.parameters())
    scheduler = StepLR(optimizer, 1)
    with Guarded(model, optimizer) as guarded:
        for step in range(STEPS):
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step))
            guarded.step()
            scheduler.step()
    assert len(searches) == 1


def test_a_tensor_that_the_loss_names_is_copied_once_for_each_batch(monkeypatch):
    copies = record_calls(monkeypatch, arrays, "HostCopy")
    model = toy.Net()
    center = torch.zeros(toy.WIDTH)
    with Guarded(model, toy.sgd(model.parameters())) as guarded:
        for step in range(STEPS):
            guarded.backward(lambda x: toy.error(model(x) - center, x), toy.batch(step))
            guarded.step()
    of_center = [tensor for (tensor,) in copies if tensor.data_ptr() == center.data_ptr()]
    assert len(of_center) == STEPS


def test_a_dict_whose_keys_alone_have_changed_is_put_back():
    seen = {"first": True}
    saved = SavedCollection(seen, "seen")
    seen["second"] = seen.pop("first")
    assert saved.has_changed(seen)
    saved.restore(holding("seen", seen))
    assert seen == {"first": True}
