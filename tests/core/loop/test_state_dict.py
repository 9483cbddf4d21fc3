"""What a plain loop's state keeps besides its place in the data."""

import io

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


def test_a_healthy_loop_has_only_the_keys_that_released_checkpoints_have():
    """torch.distributed.checkpoint loads into the running state, and fails on a key that its files lack."""
    model = toy.Net()
    with Guarded(model, toy.sgd(model.parameters())) as guarded:
        train(guarded, model, range(2))
        saved = guarded.state_dict()
    dcp.save({"keepstep": {key: saved[key] for key in ("batches", "bookmarks")}}, checkpoint_id="saved")

    with Guarded(model, toy.sgd(model.parameters())) as guarded:
        state = {"keepstep": guarded.state_dict()}
        dcp.load(state, checkpoint_id="saved")
        guarded.load_state_dict(state["keepstep"])
        assert guarded.state_dict()["batches"] == 2
