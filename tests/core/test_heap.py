"""A search of all objects does no harm to the job's own threads."""

import random
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch

from keepstep._heap import held_tensors, instances_of
from keepstep._step.state.rng.own_generators import own_generators_put_back
from keepstep.loop import Guarded
from support import engines, ranks, toy


@contextmanager
def prefetching():
    """A thread that is nearly always in the middle of building a tuple. Gives the errors that it meets."""
    errors = []
    is_over = threading.Event()

    def prefetch():
        while not is_over.is_set():
            try:
                tuple(time.sleep(1e-4) for _ in range(4))
            except SystemError as error:
                errors.append(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread = threading.Thread(target=prefetch)
    thread.start()
    try:
        yield errors
    finally:
        is_over.set()
        thread.join()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("place", ["nowhere", "backward"])
def test_a_run_leaves_a_thread_that_builds_tuples_alive(place):
    def case():
        fault = toy.Fault(place, 1)
        model, optimizer = engines.wrap("ddp", toy.Net(fault))
        with prefetching() as errors, Guarded(model, optimizer) as guarded:
            for fault.now in range(3):
                guarded.backward(lambda x: toy.error(model(x), x), toy.batch(fault.now))
                guarded.step()
        assert errors == []
        return engines.full_weights(model)

    toy.assert_same(ranks.run(case), toy.reference(3))


def test_so_does_the_search_for_generators_which_still_looks_into_tuples():
    holder = [((torch.Generator(), random.Random(0)), [])]
    of_torch, of_python = holder[0][0]
    with prefetching() as errors, own_generators_put_back():
        drawn = torch.rand((), generator=of_torch), of_python.random()
    assert errors == []
    assert drawn == (torch.rand((), generator=of_torch), of_python.random())


def test_subclasses_are_found_and_no_proxy_is_asked_for_its_class():
    class Base:
        pass

    class Derived(Base):
        pass

    class Proxy:
        @property
        def __class__(self):
            raise AssertionError("It was asked.")

    objects = [Base(), Derived(), Proxy()]
    assert set(instances_of(Base)) == set(objects[:2])


def test_a_tensor_that_only_torch_holds_is_not_among_the_held_ones():
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.full((3,), 41.0)
    kept = [((torch.full((3,), 42.0),),)]
    found = {
        float(each[0])
        for each in held_tensors()
        if type(each) is torch.Tensor and each.shape == (3,) and not each.requires_grad
    }
    assert float(kept[0][0][0][0]) in found and 41.0 not in found
