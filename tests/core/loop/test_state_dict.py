"""What a plain loop's state keeps besides its place in the data."""

import io
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp

from keepstep.loop import Guarded
from support import engines, ranks, toy


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def train(guarded, model, steps, data=toy.batch, fault=None):
    for step in steps:
        if fault:
            fault.set_step(step)
        guarded.backward(lambda x: toy.error(model(x), x), data(step))
        guarded.step()


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp2"))
def test_a_resumed_loop_goes_on_with_its_remedy(engine, caplog):
    def case():
        fault = toy.Fault("backward", step=1, times=toy.UNTIL_SPLIT)
        model, optimizer = engines.wrap(engine, toy.Net(fault))
        options = {"auto_microbatch": {"weight": "samples"}}
        with Guarded(model, optimizer, **options) as guarded:
            train(guarded, model, range(2), fault=fault)
            state = stored(guarded.state_dict())

        sizes = []
        model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        with Guarded(model, optimizer, **options) as guarded:
            guarded.load_state_dict(state)
            train(guarded, model, range(2, 4))
        return engines.full_weights(model), max(sizes), caplog.text

    results = ranks.run(case)
    toy.assert_same([weights for weights, _, _ in results], toy.reference(4))
    assert [size for _, size, _ in results] == [4, 4]
    assert "resuming at a microbatch size of 4 for train" in results[0][2]


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp2"))
def test_a_resumed_loop_has_its_regrown_table(engine):
    def case():
        model, optimizer = engines.wrap(engine, toy.with_positions(toy.Net()))
        with Guarded(model, optimizer) as guarded:
            train(guarded, model, range(2), data=lambda step: toy.batch(step, size=5))
            state = stored(guarded.state_dict())

        net = toy.with_positions(toy.Net())
        model, optimizer = engines.wrap(engine, net)
        with Guarded(model, optimizer) as guarded:
            guarded.load_state_dict(state)
            return len(net.blocks[1].up[0].table)

    assert ranks.run(case) == [5, 5]


@pytest.mark.parametrize("fails_before_saving", [False, True])
@pytest.mark.parametrize("fails_before_loading", [False, True])
def test_through_a_distributed_checkpoint(fails_before_saving, fails_before_loading, caplog):
    """It loads only the keys of the running state, and fails on one that its files lack."""

    @contextmanager
    def after_two_steps(fails):
        fault = toy.Fault("backward", step=1, ranks=(0,) * fails, times=2)
        model = toy.Net(fault)
        with Guarded(model, toy.sgd(model.parameters())) as guarded:
            train(guarded, model, range(2), fault=fault)
            yield guarded

    with after_two_steps(fails_before_saving) as guarded:
        assert guarded.state_dict().keys() == {"batches", "bookmarks"}  # Released states have these.
        dcp.save({"keepstep": guarded}, checkpoint_id="saved")
    with after_two_steps(fails_before_loading) as guarded:
        dcp.load({"keepstep": guarded}, checkpoint_id="saved")
    assert ("resuming with 2 blocks recomputed" in caplog.text) == fails_before_saving
    assert "may differ" not in caplog.text


def test_damaged_remedies_cost_one_warning_and_not_the_place():
    model = toy.Net()
    with Guarded(model) as guarded:
        state = guarded.state_dict()
    expected = torch.rand(3)
    state["bookmarks"].append("entry:damaged")
    with Guarded(model) as guarded, pytest.warns(UserWarning, match="remedies and tables are damaged"):
        guarded.load_state_dict(state)
    assert torch.equal(torch.rand(3), expected)
