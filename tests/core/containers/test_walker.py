"""All walkers share one definition of a container, and differ only in which ones they open."""

from collections import Counter, OrderedDict, deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from keepstep._containers.batches import BATCHES, tensors
from keepstep._containers.walker import BUILT_INS, COLLECTIONS, OBJECTS, breadth_first

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Sample:
    value: object


@pytest.mark.parametrize(
    ("value", "opened_by"),
    [
        ({"a": 1}, [BATCHES, BUILT_INS, COLLECTIONS, OBJECTS]),
        (Pair(1, 1), [BATCHES, COLLECTIONS, OBJECTS]),
        (OrderedDict(a=1), [BATCHES, COLLECTIONS, OBJECTS]),
        (Sample(1), [BATCHES, OBJECTS]),
        (deque([1], maxlen=2), [COLLECTIONS]),
        ({1}, [COLLECTIONS]),
        (SimpleNamespace(a=1), [OBJECTS]),
        ("text", []),
    ],
)
def test_a_walker_rebuilds_what_it_opens_and_takes_the_rest_for_a_leaf(value, opened_by):
    for walker in (BATCHES, BUILT_INS, COLLECTIONS, OBJECTS):
        changed = walker.with_leaves(value, lambda leaf: "changed")
        if walker in opened_by:
            assert type(changed) is type(value)
            assert set(walker.leaves(changed)) == {"changed"}
            assert set(walker.leaves(value)) == {1}
        else:
            assert changed == "changed"


def test_a_path_is_the_expression_that_a_user_would_write():
    batch = {"inputs": [Pair(0, Sample(torch.ones(1)))]}
    assert [path for path, _ in tensors(batch)] == ["batch['inputs'][0].second.value"]


def test_refilling_a_counter_does_not_add():
    counter = Counter(a=1, b=2)
    COLLECTIONS.refill(counter, {"a": 5})
    assert counter == {"a": 5}


def test_breadth_first_meets_the_nearest_values_first():
    below = {"root": ["left", "right"], "left": ["deep"]}
    met = []

    def visit(name):
        met.append(name)
        return below.get(name, [])

    breadth_first(["root"], visit)
    assert met == ["root", "left", "right", "deep"]
