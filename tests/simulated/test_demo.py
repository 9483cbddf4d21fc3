"""The README's demo job survives the failure of a real allocation on the device."""

import pytest
import torch
import transformers as hf

import demo
import demo_model
from support import ranks, simcuda

DEADLINE = 1200
LONG_STEP = 1

pytestmark = [
    pytest.mark.parametrize("engine", ["ddp", "zero3"]),
    pytest.mark.usefixtures("model"),
]


@pytest.fixture(params=["small", pytest.param("pretrained", marks=pytest.mark.full_only)])
def model(request, monkeypatch, tmp_path):
    """distilgpt2 is slow on this device. CI's model keeps its vocabulary, whose logits fill the memory."""
    monkeypatch.setattr(demo, "STEPS", 3)
    if request.param == "small":
        torch.manual_seed(0)
        hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_head=2, n_layer=3)).save_pretrained(tmp_path)
        hf.AutoTokenizer.from_pretrained(demo_model.PRETRAINED).save_pretrained(tmp_path)
        monkeypatch.setattr(demo_model, "PRETRAINED", str(tmp_path))
        monkeypatch.setattr(demo_model, "LENGTH", 8)
        monkeypatch.setattr(demo_model, "LONG_LENGTH", demo_model.LONG_LENGTH // 8)
        monkeypatch.setattr(demo_model, "HEADROOM_MB", demo_model.HEADROOM_MB // 8)


def train_guarded(engine, faults):
    """Returns each rank's update, and how many allocations have failed on each."""

    def case():
        _, update = demo.train(engine, [demo.keepstep()], faults, LONG_STEP)
        return update, simcuda.statistics()["failures"]

    return zip(*ranks.run(case, deadline=DEADLINE), strict=True)


def test_it_ends_on_the_weights_of_a_run_with_enough_memory(engine):
    updates, failures = train_guarded(engine, ["cycle", "layerdrop", "memory"])
    assert failures[0] == 0 and failures[1] > 0, failures
    expected, failures = train_guarded(engine, ["cycle", "layerdrop"])
    assert failures == (0, 0)
    assert demo.distance(updates, expected) < 1e-4


def test_control_without_keepstep_one_rank_fails_and_its_peer_never_finishes(engine):
    def case():
        demo.train(engine, [], ["memory"], 0)

    peer, failed = ranks.outcomes(case, deadline=DEADLINE, grace=2)
    assert failed.error.startswith("OutOfMemoryError: CUDA out of memory. Tried to allocate"), failed
    assert peer.status == "hang", peer
