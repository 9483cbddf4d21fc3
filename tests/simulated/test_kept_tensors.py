"""Wherever a loop keeps a batch's tensors, they leave the device after its turn, and return for a replay."""

import contextlib
import functools
import gc
import types
import weakref

import pytest
import torch

from keepstep.loop import Guarded
from support import ranks, simcuda, toy

ROWS = 2**12
WINDOW = 4
SLACK = 2**15  # A batch has 128 kB.


class Graph:
    """Of a class that keepstep does not know."""

    def __init__(self, nodes, targets):
        self.nodes = nodes
        self.store = {"targets": targets}
        self.view = View(self)


class View:
    """Knows its owner by a weak reference, as the storages of torch_geometric do."""

    def __init__(self, owner):
        self.owner = weakref.ref(owner)
        self.first_row = owner.nodes[0]


def pairs():
    for index in range(3 * WINDOW):
        yield index, toy.batch(index, size=ROWS).cuda(), toy.batch(index + 99, size=ROWS).cuda()


def error(model, x, y):
    return (model(x) - y).square().mean()


def in_an_object(model, run):
    def loss(graph):
        assert graph.view.owner() is graph
        graph.nodes.mul_(0.5)
        graph.nodes = graph.nodes + 1
        return error(model, graph.nodes, graph.store.pop("targets"))

    for index, x, y in pairs():
        run(index, loss, Graph(x, y))


def in_a_loops_variable(model, run):
    for index, x, y in pairs():
        run(index, lambda x: error(model, x, y), x)  # noqa: B023


def in_a_calls_variable(model, run):
    def train(index, x, extras):
        run(index, lambda x: error(model, x, extras["y"]), x)

    for index, x, y in pairs():
        train(index, x, {"y": y})


def in_a_variables_object(model, run):
    for index, x, y in pairs():
        graph = Graph(x, y)
        run(index, lambda _: error(model, graph.nodes, graph.store["targets"]), None)  # noqa: B023


def in_defaults(model, run):
    for index, x, y in pairs():
        run(index, lambda _, x=x, *, y=y: error(model, x, y), None)


def in_a_partial(model, run):
    for index, x, y in pairs():
        run(index, functools.partial(error, model, y=y), x)


def in_an_attribute(model, run):
    """Like the memory of a recurrent model."""
    model.memory = torch.zeros(ROWS, toy.WIDTH, device="cuda")

    def loss(x):
        output = model(x + model.memory)
        model.memory = output.detach()
        return toy.error(output, x)

    for index, x, _ in pairs():
        run(index, loss, x)


def in_a_tuple_attribute(model, run):
    """Like the state of an LSTM."""
    model.state = tuple(torch.zeros(ROWS, toy.WIDTH, device="cuda") for _ in range(2))

    def loss(x):
        output = model(x + model.state[0] - model.state[1])
        model.state = output.detach().tanh(), x / 2
        return toy.error(output, x)

    for index, x, _ in pairs():
        run(index, loss, x)


def in_a_variable_that_the_step_changes(model, run):
    for index, x, y in pairs():
        run(index, lambda x: error(model, x, y.mul_(0.5)), x)  # noqa: B023


def in_a_variable_that_the_step_replaces(model, run):
    memory = torch.zeros(ROWS // 2, toy.WIDTH, device="cuda")

    def loss(x):
        nonlocal memory
        output = model(x + memory.repeat(2, 1))
        memory = output[::2].detach().tanh()
        return toy.error(output, x)

    for index, x, _ in pairs():
        run(index, loss, x)


def in_a_dict_that_a_hook_fills(model, run):
    features = {}
    model.blocks[1].register_forward_hook(lambda *call, into=features: into.update(middle=call[2]))
    for index, x, y in pairs():
        run(index, lambda x: error(model, x, y) + features["middle"].square().mean(), x)  # noqa: B023
    features.clear()  # Their graph leads back to the model, in a cycle that no collector sees.


def in_a_teachers_output(model, run):
    for index, x, _ in pairs():
        with torch.inference_mode():
            y = x.tanh()
        run(index, lambda x: error(model, x, y), x)  # noqa: B023


def in_an_output_of_any_class(model, run):
    holder = types.SimpleNamespace()

    def loss(x):
        holder.output = torch.distributions.Normal(model(x), 1.0, validate_args=False)
        return toy.error(holder.output.loc, x)

    for index, x, _ in pairs():
        run(index, loss, x)


def in_two_functions_by_turns(model, run):
    for index, x, y in pairs():
        losses = [lambda x: error(model, x, y), lambda x: error(model, -x, y)]  # noqa: B023
        run(index, losses[index % 2], x)


def in_an_object_with_a_shared_expanded_mask(model, run):
    mask = torch.ones(ROWS, 1, device="cuda").expand(ROWS, 2**10)
    for index, x, y in pairs():
        batch = types.SimpleNamespace(x=x, y=y, mask=mask)
        run(index, lambda batch: error(model, batch.x * batch.mask[:, :1], batch.y), batch)


LOOPS = [
    in_an_object_with_a_shared_expanded_mask,
    in_two_functions_by_turns,
    in_an_output_of_any_class,
    in_a_teachers_output,
    in_a_variable_that_the_step_changes,
    in_a_variable_that_the_step_replaces,
    in_a_dict_that_a_hook_fills,
    in_an_object,
    in_a_loops_variable,
    in_a_calls_variable,
    in_a_variables_object,
    in_defaults,
    in_a_partial,
    in_an_attribute,
    in_a_tuple_attribute,
]


def trained(loop, is_guarded, fails_at=None):
    """The weights, and the peak of device memory after the first optimizer step."""
    fault = toy.Fault("backward", fails_at, ranks=(0,))
    model = toy.Net(fault).cuda()
    optimizer = toy.sgd(model.parameters())

    def run(index, loss, batch):
        fault.now = index
        is_last = (index + 1) % WINDOW == 0
        if guarded:
            guarded.backward(loss, batch, accumulate=not is_last)
        else:
            loss(batch).backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
        if index == WINDOW:
            gc.collect()
            simcuda.reset_peaks()

    with Guarded(model, optimizer) if is_guarded else contextlib.nullcontext() as guarded:
        loop(model, run)
        peak = simcuda.statistics()["peak"]
    return {name: values.cpu() for name, values in model.state_dict().items()}, peak


@pytest.mark.parametrize("loop", LOOPS)
def test_a_window_needs_no_more_device_memory(loop):
    def case():
        return [trained(loop, is_guarded)[1] for is_guarded in (False, True)]

    ((bare, guarded),) = ranks.run(case, 1)
    assert guarded <= bare + SLACK


@pytest.mark.parametrize("loop", LOOPS)
def test_a_replay_ends_on_the_weights_of_a_bare_run(loop, caplog):
    def case():
        return trained(loop, False)[0], trained(loop, True, fails_at=2 * WINDOW - 1)[0], caplog.text

    ((bare, recovered, said),) = ranks.run(case, 1)
    torch.testing.assert_close(recovered, bare)
    assert "Attempts redone" in said
