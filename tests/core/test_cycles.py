import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import keepstep
from support import toy


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.booleans()), max_size=10), st.data())
def test_links_back_up_a_random_tree_leave_no_trace_and_still_resolve(shape, data):
    nodes = [nn.Linear(1, 1)]
    ancestors = [[0]]
    for parent, is_container in shape:
        parent %= len(nodes)
        nodes.append(nn.ModuleDict() if is_container else nn.Linear(1, 1))
        nodes[parent].add_module(f"child{len(nodes)}", nodes[-1])
        ancestors.append([*ancestors[parent], len(nodes) - 1])
    keys = list(nodes[0].state_dict())
    links = []
    for index in data.draw(st.sets(st.integers(0, len(nodes) - 1), min_size=1)):
        links.append((nodes[index], nodes[data.draw(st.sampled_from(ancestors[index]))]))
        nodes[index].add_module("back", links[-1][1])

    assert list(keepstep.break_cycles(nodes[0]).state_dict()) == keys
    for holder, target in links:
        assert holder.back is target


def test_a_model_in_a_container_is_still_callable_and_the_container_keeps_its_other_items():
    net = toy.Net()
    net.models = nn.ModuleList([net, nn.Linear(2, 2)])
    keepstep.break_cycles(net)
    assert torch.equal(net.models[0](toy.batch(0)), net(toy.batch(0)))
    assert net.models[0] is net and next(iter(net.models)) is net
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert twin.models[0] is twin and list(twin.state_dict()) == list(net.state_dict())
    assert [key for key in net.state_dict() if "models" in key] == ["models.1.weight", "models.1.bias"]


def test_the_wrapper_keeps_its_module():
    net = toy.Net()
    wrapper = nn.DataParallel(net)
    net.loss = toy.HoldingLoss(wrapper)
    keepstep.break_cycles(net)
    assert net.loss.model is wrapper
    assert list(wrapper.parameters()) == list(net.parameters())


def test_where_model_and_loss_hold_each_other_the_model_is_the_owner():
    root = nn.Module()
    net = toy.Net()
    root.criterion = net.criterion = toy.HoldingLoss(net)
    root.net = net
    assert list(keepstep.break_cycles(root).state_dict()) == [f"net.{key}" for key in toy.Net().state_dict()]


def test_a_shared_module_is_no_cycle():
    root = nn.Module()
    root.net = toy.Net()
    root.loss = toy.HoldingLoss(root.net)
    keys = list(root.state_dict())
    assert list(keepstep.break_cycles(root).state_dict()) == keys


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_links_to_itself(duplicate):
    net = toy.Net()
    net.loss = toy.HoldingLoss(net)
    net.loss.more = nn.ModuleList([net])
    other = duplicate(keepstep.break_cycles(net))
    assert other.loss.model is other
    assert other.loss.more[0].head is other.head


def test_bind_model_reaches_nested_losses_and_keeps_their_keys():
    net = toy.Net()
    loss = nn.Module()
    loss.inner = toy.HoldingLoss(net)
    loss.listed = nn.ModuleList([net])
    loss.plain = [net]
    loss.teacher = teacher = toy.Net()
    keys = list(loss.state_dict())
    wrapper = nn.DataParallel(net)
    assert keepstep.bind_model(loss, wrapper) is loss
    assert loss.inner.model is loss.plain[0] is loss.listed[0] is wrapper
    assert loss.teacher is teacher
    assert list(loss.state_dict()) == keys
    assert keepstep.bind_model(loss, wrapper).inner.model is wrapper


def test_bind_model_on_a_loss_inside_its_model_makes_no_cycle():
    net = toy.Net()
    net.loss = toy.HoldingLoss(net)
    wrapper = nn.DataParallel(keepstep.break_cycles(net))
    keepstep.bind_model(net.loss, wrapper)
    assert net.loss.model is wrapper
    assert list(net.state_dict()) == list(toy.Net().state_dict())


def test_wrong_arguments_are_named():
    with pytest.raises(keepstep.ConfigurationError, match="HoldingLoss does not hold the Net"):
        keepstep.bind_model(toy.HoldingLoss(toy.Net()), nn.DataParallel(toy.Net()))
    with pytest.raises(keepstep.ConfigurationError, match="not a str"):
        keepstep.break_cycles("model")
