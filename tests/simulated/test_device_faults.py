"""Faults that only CUDA's and NCCL's code paths have."""

import traceback
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import keepstep
from keepstep._distributed import LateValues
from keepstep._distributed.recovery import last_resort
from keepstep.loop import Guarded
from support import engines, ranks, simcuda, toy


def trained(model, loss, batch, fails_at=None, window=1, failures=1):
    """Six batches in one process. The host runs ahead, so a copy that is read too early shows."""
    left = [failures]

    def compute(part):
        value = loss(part)
        if index == fails_at and left[0] and torch.is_grad_enabled():
            left[0] -= 1
            raise torch.OutOfMemoryError("CUDA out of memory. (injected)")
        return value

    with Guarded(model, toy.sgd(model.parameters())) as guarded:
        for index in range(6):
            simcuda.sleep(0.02)
            accumulate = (index + 1) % window > 0
            guarded.backward(compute, batch(index), accumulate=accumulate)
            if not accumulate:
                guarded.step()
    return {name: values.cpu() for name, values in model.state_dict().items()}


def assert_a_retry_changes_nothing(run, fails_at):
    ((recovered, healthy),) = ranks.run(lambda: (run(fails_at), run(None)), 1)
    torch.testing.assert_close(recovered, healthy)


class Marked(torch.Tensor):
    """Like the images and masks of torchvision."""


def shifted(rows):
    return rows[:, : toy.WIDTH], rows[:, 1 : toy.WIDTH + 1]


BATCHES = {
    "separate": lambda index, corpus: (toy.batch(index).cuda(), toy.batch(index + 9).cuda()),
    "the same twice": lambda index, corpus: (toy.batch(index).cuda(),) * 2,
    "overlapping": lambda index, corpus: shifted(toy.batch(index).repeat(1, 2).cuda()),
    "expanded": lambda index, corpus: (x := toy.batch(index).cuda(), x[:, :1].expand_as(x)),
    "marked": lambda index, corpus: (toy.batch(index).cuda().as_subclass(Marked), toy.batch(9).cuda()),
    "of a data set on the device": lambda index, corpus: shifted(corpus[:, index:]),
    "in reused memory": lambda index, corpus: (
        corpus[:, : toy.WIDTH].copy_(toy.batch(index)),
        corpus[:, -1:],
    ),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_windows_batches_come_back_from_the_host_as_they_arrived(kind):
    def run(fails_at):
        model = toy.Net().cuda()
        model.head = nn.Sequential(nn.BatchNorm1d(toy.WIDTH), model.head).cuda()
        corpus = toy.batch(0).repeat(1, 4).cuda()

        def loss(pair):
            assert (type(pair[0]) is Marked) == (kind == "marked")
            pair[0].data.mul_(0.5)
            return (model(pair[0].as_subclass(torch.Tensor)) - pair[1]).square().mean()

        state = trained(model, loss, lambda index: BATCHES[kind](index, corpus), fails_at, window=3)
        return state | {"corpus": corpus.cpu()}

    assert_a_retry_changes_nothing(run, 5)


def test_a_batch_leaves_the_device_when_its_turn_is_over():
    def case():
        model = toy.Net().cuda()
        with Guarded(model, toy.sgd(model.parameters())) as guarded:
            batch = toy.batch(0).cuda()
            memory = weakref.ref(batch.untyped_storage())
            guarded.backward(lambda x: model(x).mean(), batch, accumulate=True)
            del batch
            torch.cuda.synchronize()
            return memory() is None

    assert ranks.run(case, 1) == [True]


def test_a_retry_restores_the_generator_of_every_device_that_the_model_spans():
    def run(fails_at):
        torch.manual_seed(0)
        model = nn.ModuleList(nn.Sequential(nn.Dropout(), nn.Linear(8, 8)).cuda(index) for index in range(2))

        def loss(x):
            output = model[1](model[0](x).cuda(1))
            return (output @ output.T).logsumexp(1).mean()  # its rows are coupled, so it is not split

        return trained(model, loss, lambda index: toy.batch(index).cuda(), fails_at, failures=3)

    assert_a_retry_changes_nothing(run, 2)


def test_and_so_does_a_resume():
    def case():
        with Guarded(toy.Net().cuda()) as guarded:
            state = guarded.state_dict()
            expected = [torch.rand(3, device=index).tolist() for index in range(2)]
            guarded.load_state_dict(state)
            assert [torch.rand(3, device=index).tolist() for index in range(2)] == expected

    ranks.run(case, 1)


@pytest.mark.parametrize("world", [1, 2])
def test_a_device_assert_keeps_the_line_that_has_caused_it(world):
    def case():
        model, optimizer = engines.wrap("ddp", nn.Embedding(10, 4))

        def faulty_lookup(tokens):
            simcuda.sleep(0.2)
            output = model(tokens)
            torch.cuda.synchronize()  # as CUDA_LAUNCH_BLOCKING=1 does
            return output.mean()

        tokens = torch.tensor([1, 99 if ranks.rank() == 0 else 2]).cuda()
        with (
            pytest.raises(RuntimeError, match="device-side assert") as caught,
            Guarded(model, optimizer) as guarded,
        ):
            guarded.backward(faulty_lookup, tokens)
        return "".join(traceback.format_exception(caught.value))

    assert "in faulty_lookup" in ranks.run(case, world)[0]


def test_events_are_given_no_stream_since_older_versions_and_mps_refuse_one(monkeypatch):
    record = torch.cuda.Event.record
    monkeypatch.setattr(torch.cuda.Event, "record", lambda event: record(event))

    def case():
        simcuda.sleep(0.2)
        return LateValues(torch.ones(2, device="cuda:1") * 3).read()

    assert ranks.run(case, 1) == [[3, 3]]


def test_a_rank_that_waits_for_a_groups_set_up_says_why_and_exits(monkeypatch):
    def case():
        model, optimizer = engines.wrap("ddp", toy.Net())
        group = dist.new_group()
        with Guarded(model, optimizer) as guarded:
            for step in range(4):
                guarded.backward(lambda x: model(x).mean(), toy.batch(step).cuda())
                guarded.step()
                if (step, ranks.rank()) == (1, 0):
                    dist.all_reduce(torch.ones(1).cuda(), group=group)

    monkeypatch.setattr(last_resort, "_PATIENCE_SECONDS", 1)
    stray, peer = ranks.outcomes(case, grace=30)
    assert stray.status == "abort" and "HangError: Ranks disagree" in stray.output, stray
    assert peer.error.startswith("HangError: Ranks disagree") and "all_reduce" in peer.error, peer


def test_a_nan_on_a_device_reaches_neither_weights_nor_buffers():
    def case():
        model = toy.Net()
        model.head = nn.Sequential(nn.BatchNorm1d(toy.WIDTH), model.head)
        model.cuda()

        def batch(index):
            return toy.batch(index).cuda() * (torch.nan if index == 2 else 1)

        with pytest.raises(keepstep.NonFiniteError, match="batch 2: the input batch is not finite"):
            trained(model, lambda x: model(x).square().mean(), batch)
        return all(values.isfinite().all() for values in model.state_dict().values())

    assert ranks.run(case, 1) == [True]
