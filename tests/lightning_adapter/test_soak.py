import pytest

from support import engines
from support.soak import soak


@pytest.mark.parametrize("engine", engines.cases("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3"))
@pytest.mark.in_ci(engine=["zero3"])
def test_every_fault_at_once(engine):
    error, _, failures = soak(engine, 40)
    assert error < 1e-6 and failures
