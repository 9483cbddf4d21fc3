"""Work in flight that the simulated device cannot show, or that needs no device: sends and receives,
CUDA graphs, and ZeRO-3's events. These run on gloo, with stand-ins for CUDA's capture state and events.
"""

import re
import sys
import time

import pytest
import torch
import torch.distributed as dist

import keepstep
from keepstep.loop import Guarded
from support import engines, ranks, routes, toy


def train(engine, net, before_pass=lambda: None, data=toy.batch, optimizer=toy.sgd, **options):
    model, optimizer = engines.wrap(engine, net, optimizer=optimizer)
    fault = net.blocks[0].fault

    def loss(x):
        before_pass()
        return toy.error(model(x), x)

    with Guarded(model, optimizer, **options) as guarded:
        for fault.now in range(4):
            guarded.backward(loss, data(fault.now))
            guarded.step()
    return engines.full_weights(model)


def test_a_rank_that_is_not_in_the_step_gets_no_zeros():
    def case():
        model, optimizer = engines.wrap("ddp", toy.Net(toy.Fault("forward", now=0)))
        with Guarded(model, optimizer) as guarded:
            if ranks.rank() == 0:
                work = dist.all_reduce(torch.ones(2), async_op=True)
                time.sleep(1.5)
                raise ValueError(f"served: {work.is_completed()}")
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(0))

    assert "ValueError: served: False" in ranks.errors(case, grace=20)[0]


def swap_in_a_batch():
    """As `batch_isend_irecv` does it under NCCL."""
    with dist._coalescing_manager():
        works = [dist.isend(torch.ones(1), 1 - ranks.rank()), dist.irecv(torch.ones(1), 1 - ranks.rank())]
    for work in works:
        work.wait()


def capture_a_collective():
    torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
    dist.all_reduce(torch.ones(1))
    torch.cuda.is_initialized = lambda: False


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        pytest.param(swap_in_a_batch, "batch_isend_irecv", marks=pytest.mark.current),
        (capture_a_collective, "CUDA graph"),
    ],
)
def test_a_step_that_dummies_cannot_drain_trains_and_then_stops_with_the_cause(action, cause):
    def case(place):
        return train("ddp", toy.Net(toy.Fault(place, 2)), action)

    toy.assert_same(ranks.run(lambda: case("nowhere")), toy.reference(4))
    for error in ranks.errors(lambda: case("forward")):
        assert re.match(f"OutOfMemoryError: .*Cannot redo the step: .*{cause}", error), error


def test_a_guarded_step_cannot_be_captured(monkeypatch):
    with Guarded(model := toy.Net()) as guarded, monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "is_initialized", lambda: True)
        patches.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(keepstep.UnsupportedError, match="cannot be captured in a CUDA graph"):
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(0))


@pytest.mark.current
def test_zero3_keeps_to_its_limit_on_fetches_in_flight_when_ranks_diverge():
    def case():
        from deepspeed.accelerator import get_accelerator

        from keepstep._engines.zero.stand_in import Zero3StandIn

        class Event:
            """Of a device that finishes nothing until it is waited for."""

            def record(self):
                if not sys._getframe(1).f_code.co_filename.endswith(
                    "stage3.py"
                ):  # its events are of gradients
                    in_flight.add(self)

            def query(self):
                return False

            def synchronize(self):
                in_flight.discard(self)

        def fetch(self, keys):
            before = set(in_flight)
            values = real_fetch(self, keys)
            counts.append((len(in_flight - before), len(in_flight)))
            return values

        in_flight = set()
        counts = []
        accelerator = type(get_accelerator())
        real_fetch = Zero3StandIn.fetch
        Zero3StandIn.fetch = fetch
        accelerator.Event = Event
        accelerator.handles_memory_backpressure = lambda _: False
        weights = train("zero3", routes.Skipping(), data=routes.routed_batch, optimizer=routes.decaying_sgd)
        return weights, counts

    weights, counts = zip(*ranks.run(case), strict=True)
    toy.assert_same(weights, routes.reference("zero3", routes.Skipping(), 4, data=routes.routed_batch))
    assert len(counts[0]) > 4 and all(new == 1 and pending <= 3 for new, pending in counts[0]), counts
