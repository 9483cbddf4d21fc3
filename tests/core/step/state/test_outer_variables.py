"""The tensors that a plain loop's step keeps in the code around it move once, however it is recovered."""

import collections
import functools
import types

import numpy as np
import pytest
import torch

import keepstep
from keepstep.loop import Guarded
from support import engines, ranks, toy

STEPS = 6

# Each loop takes a model, and gives a function that makes the loss function for a step.


def targets_changed_in_place(model):
    def for_step(step):
        y = toy.batch(step + 50, 0)
        return lambda x: (model(x) - y.mul_(0.5)).square().mean()

    return for_step


def an_array_changed_in_place(model):
    def loss(x, y):
        y *= 0.5
        return (model(x) - torch.tensor(y)).square().mean()

    return lambda step: functools.partial(loss, y=toy.batch(step + 50, 0).numpy())


def targets_in_memory_that_is_used_again(model):
    y = np.zeros((toy.BATCH, toy.WIDTH), np.float32)
    shared = torch.from_numpy(y)

    def for_step(step):
        y[:] = toy.batch(step + 50, 0)
        return lambda x: (model(x) - shared).square().mean()

    return for_step


def state_in_a_variable(model):
    state = None

    def loss(x):
        nonlocal state
        output = model(x if state is None else x + state / 9)
        state = output.detach()
        return toy.error(output, x)

    return lambda _: loss


def state_in_a_helpers_variable(model):
    helper = state_in_a_variable(model)(0)
    return lambda _: lambda x: helper(x)


def state_in_a_dict_that_starts_empty(model):
    states = {}

    def loss(x):
        output = model(x + states.get("last", 0))
        states["last"] = output.detach() / 9
        return toy.error(output, x)

    return lambda _: loss


class Learner:
    def __init__(self, model):
        self.model = model
        self.center = torch.zeros(toy.WIDTH)

    def loss(self, x):
        output = self.model(x)
        self.center.lerp_(output.detach().mean(0), 0.5)
        return toy.error(output - self.center, x)


def state_in_the_methods_object(model):
    learner = Learner(model)
    return lambda _: learner.loss


def features_that_a_hook_collects(model):
    def hook_for(holder):
        return lambda _, __, output: setattr(holder, "middle", output)

    features = types.SimpleNamespace(weight=torch.tensor(0.1))
    getattr(model, "module", model).blocks[1].register_forward_hook(hook_for(features))
    return lambda _: lambda x: toy.error(model(x), x) + features.weight * features.middle.square().mean()


def features_that_a_hook_assigns(model):
    middle = None

    def hook(_, __, output):
        nonlocal middle
        middle = output

    getattr(model, "module", model).blocks[1].register_forward_hook(hook)
    return lambda _: lambda x: toy.error(model(x), x) + 0.1 * middle.square().mean()


def targets_under_a_decorator(model):
    y = None

    @torch.autocast("cpu", enabled=False)
    def loss(x):
        return (model(x) - y).square().mean()

    def for_step(step):
        nonlocal y
        y = toy.batch(step + 50, 0)
        return loss

    return for_step


def targets_that_the_loop_sets_on_an_object(model):
    inputs = types.SimpleNamespace()

    def for_step(step):
        inputs.targets = collections.UserDict(y=toy.batch(step + 50, 0))
        inputs.weight = step / 5
        return lambda x: inputs.weight * (model(x) - inputs.targets["y"]).square().mean()

    return for_step


def state_that_is_detached_when_it_is_read(model):
    states = {"last": (torch.zeros(()), torch.zeros(()))}

    def loss(x):
        first, second = (each.detach() for each in states.pop("last"))
        output = model(x + first - second)
        states["last"] = output / 9, output / 7
        return toy.error(output, x)

    return lambda _: loss


def large_outputs_that_the_step_leaves(model):
    outputs = None

    def loss(x):
        nonlocal outputs
        outputs = model(x).repeat(2**13, 1)
        return toy.error(outputs[: len(x)], x)

    return lambda _: loss


def state_in_a_dict_that_the_first_step_makes(model):
    state = None

    def loss(x):
        nonlocal state
        output = model(x if state is None else x + state["last"])
        state = {"last": output.detach() / 9}
        return toy.error(output, x)

    return lambda _: loss


def features_in_a_list(model, copies=1, clears_first=False):
    features = []
    blocks = getattr(model, "module", model).blocks
    blocks[0].register_forward_hook(lambda *call, into=features: into.append(call[2].repeat(copies, 1)))

    def loss(x):
        if clears_first:
            features.clear()
        return toy.error(model(x), x) + 0.1 * sum(each.double().square().mean() for each in features)

    def for_step(_):
        if not clears_first:
            features.clear()
        return loss

    return for_step


def large_features_in_a_list(model):
    return features_in_a_list(model, 2**13, clears_first=True)


def a_table_with_the_key_that_it_was_made_for(model):
    cache = types.SimpleNamespace(key=None, table=None, step=0)

    def loss(x):
        if cache.key != (cache.step, x.dtype):
            cache.key = cache.step, x.dtype
            cache.table = torch.full((toy.WIDTH,), cache.step / 9)
        return toy.error(model(x) + cache.table, x)

    def for_step(step):
        cache.step = step
        return loss

    return for_step


def a_history_that_grows_long(model):
    history = [torch.zeros(()) for _ in range(28)]

    def for_step(step):
        history.append(torch.tensor(step / 9))
        return lambda x: toy.error(model(x), x) * len(history) / 40

    return for_step


def a_table_whose_key_is_kept_elsewhere(model):
    tables = {"shift": torch.zeros(toy.WIDTH)}
    settings = types.SimpleNamespace(epoch=0)
    key = None

    def loss(x):
        nonlocal key
        if key != settings.epoch:
            key = settings.epoch
            tables["shift"] = torch.full((toy.WIDTH,), settings.epoch / 3)
        return toy.error(model(x) + tables["shift"], x)

    def for_step(step):
        settings.epoch = step // 3
        return loss

    return for_step


def a_preview_that_is_taken_once_in_each_step(model):
    previews = {"latest": torch.zeros(toy.WIDTH)}
    taken = set()

    def loss(x, step):
        output = model(x)
        if step not in taken:
            taken.add(step)
            previews["latest"] = output[0].detach()
        return toy.error(output, x)

    return lambda step: functools.partial(loss, step=step)


LOOPS = [
    a_preview_that_is_taken_once_in_each_step,
    a_table_whose_key_is_kept_elsewhere,
    features_in_a_list,
    large_features_in_a_list,
    a_table_with_the_key_that_it_was_made_for,
    a_history_that_grows_long,
    state_in_a_dict_that_the_first_step_makes,
    targets_under_a_decorator,
    targets_that_the_loop_sets_on_an_object,
    state_that_is_detached_when_it_is_read,
    large_outputs_that_the_step_leaves,
    targets_changed_in_place,
    an_array_changed_in_place,
    targets_in_memory_that_is_used_again,
    state_in_a_variable,
    state_in_a_helpers_variable,
    state_in_a_dict_that_starts_empty,
    state_in_the_methods_object,
    features_that_a_hook_collects,
    features_that_a_hook_assigns,
]


def train(loop, model, optimizer, fault, window):
    for_step = loop(model)
    with Guarded(model, optimizer) as guarded:
        for fault.now in range(STEPS):
            accumulate = (fault.now + 1) % window > 0
            guarded.backward(for_step(fault.now), toy.batch(fault.now), accumulate=accumulate)
            if not accumulate:
                guarded.step()
    return engines.full_weights(model)


def reference(loop, window, world):
    """Each rank has a state of its own, and so a model of its own here."""
    models = [toy.Net() for _ in range(world)]
    loops = [loop(model) for model in models]
    optimizers = [toy.sgd(model.parameters()) for model in models]
    for step in range(STEPS):
        for rank, for_step in enumerate(loops):
            for_step(step)(toy.batch(step, rank)).backward()
        if (step + 1) % window == 0:
            for twins in zip(*(model.parameters() for model in models), strict=True):
                mean = sum(each.grad for each in twins) / world
                for each in twins:
                    each.grad = mean.clone()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    return dict(models[0].named_parameters())


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize(("step", "window"), [(0, 1), (3, 1), (2, 3), (4, 3)])
def test_in_one_process(loop, place, step, window):
    fault = toy.Fault(place, step, ranks=(0,))
    model = toy.Net(fault)
    weights = train(loop, model, toy.sgd(model.parameters()), fault, window)
    assert fault.fired
    toy.assert_same([weights], reference(loop, window, 1), tolerance=1e-5)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_on_two_ranks(engine):
    def case():
        found = []
        for loop in LOOPS:
            fault = toy.Fault("backward", 4)
            found.append(train(loop, *engines.wrap(engine, toy.Net(fault)), fault, 3))
            assert fault.fired == (ranks.rank() == 1)
        return found

    for loop, weights in zip(LOOPS, zip(*ranks.run(case), strict=True), strict=True):
        toy.assert_same(weights, reference(loop, 3, 2), tolerance=1e-5)


def recover(loop, window=3):
    fault = toy.Fault("backward", 4, ranks=(0,))
    model = toy.Net(fault)
    train(loop, model, toy.sgd(model.parameters()), fault, window)


def test_what_a_step_adds_up_counts_each_batch_once():
    def loop(model):
        def loss(x):
            rows.add_(len(x))
            totals["rows"] = totals.get("rows", 0) + torch.tensor(len(x))
            return toy.error(model(x), x)

        return lambda _: loss

    rows = torch.zeros(())
    totals = {}
    recover(loop)
    assert rows == totals["rows"] == STEPS * toy.BATCH


def test_a_large_lasting_tensor_that_the_step_writes_to_is_refused():
    def loop(model):
        bank = torch.zeros(2**20)
        return lambda _: lambda x: toy.error(model(x), x) * bank.add_(1e-3)[0].item()

    with pytest.raises(keepstep.BatchError, match="bank was changed in place"):
        recover(loop, window=1)


@pytest.mark.parametrize("window", [1, 3])
def test_a_large_state_that_the_step_reads_and_replaces_is_refused(window):
    states = {"last": torch.zeros(2**20)}

    def loop(model):
        def loss(x):
            output = model(x + states["last"][0])
            states["last"] = output.detach().mean().repeat(2**20)
            return toy.error(output, x)

        return lambda _: loss

    with pytest.raises(keepstep.BatchError, match=r"reads and replaces states\.last, which is too large"):
        recover(loop, window)
    assert type(states["last"]) is torch.Tensor


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda _: torch.zeros(2**20), "was replaced between two batches"),
        (lambda model: model(toy.batch(9)[:1])[0], "has been replaced, and its gradient is needed"),
    ],
)
def test_what_the_loop_has_replaced_on_an_object_is_refused_if_a_copy_will_not_do(make, problem):
    def loop(model):
        inputs = types.SimpleNamespace()

        def for_step(_):
            inputs.shift = make(toy.Net())
            return lambda x: toy.error(model(x), x) + inputs.shift[0]

        return for_step

    with pytest.raises(keepstep.BatchError, match=f"inputs.shift {problem}"):
        recover(loop)


def test_what_the_step_does_not_name_is_left_alone():
    learner = None

    def loop(model):
        nonlocal learner
        learner = Learner(model)
        learner.bank = torch.zeros(2**20)
        learner.ready = collections.deque()

        def for_step(step):
            learner.bank += 1
            learner.ready.append(toy.batch(step))
            return learner.loss

        return for_step

    recover(loop)
    assert learner.bank[0] == len(learner.ready) == STEPS


@pytest.mark.parametrize("window", [1, 3])
def test_a_cache_that_would_go_back_without_its_key_is_refused(window):
    def loop(model):
        tables = {"shift": torch.zeros(toy.WIDTH)}
        made_for = set()

        def loss(x, step):
            if step not in made_for:
                made_for.add(step)
                tables["shift"] = torch.full((toy.WIDTH,), step / 9)
            return toy.error(model(x) + tables["shift"], x)

        return lambda step: functools.partial(loss, step=step)

    with pytest.raises(keepstep.OutOfMemoryError, match="when it runs again"):
        recover(loop, window)


def test_a_dict_whose_keys_are_parameters():
    def loop(model):
        anchors = {each: each.detach().clone() for each in model.head.parameters()}

        def loss(x):
            pull = sum((each - anchors[each]).square().sum() for each in anchors)
            return toy.error(model(x), x) + pull

        return lambda _: loss

    test_in_one_process(loop, "backward", 4, 3)
