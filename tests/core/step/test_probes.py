"""A private name that a library no longer has is found at start-up, and not in the middle of a failure."""

import pytest

from keepstep.loop import Guarded
from support import engines, ranks, toy


@pytest.mark.parametrize(
    ("engine", "owner", "name", "guard"),
    [
        ("ddp", lambda model: type(model), "_sync_module_buffers", "Lockstep"),
        ("fsdp1", lambda model: model._handle, "_needs_pre_forward_unshard", "AutoMicrobatch"),
        ("fsdp2", lambda model: model._get_fsdp_state(), "_states_to_forward_prefetch", "Lockstep"),
        *[
            pytest.param(*case, marks=pytest.mark.current)
            for case in [
                ("zero2", lambda model: type(model.optimizer), "_release_ipg_buffers", "AutoMicrobatch"),
                ("zero3", lambda model: model.optimizer, "grad_partitions_flat_buffer", "AutoMicrobatch"),
            ]
        ],
    ],
)
def test_a_guard_whose_name_is_missing_switches_off_with_that_name(engine, owner, name, guard):
    def case():
        model, optimizer = engines.wrap(engine, toy.Net())
        delattr(owner(model), name)
        with pytest.warns(UserWarning) as said, Guarded(model, optimizer):
            pass
        return [str(warning.message) for warning in said]

    for said in ranks.run(case):
        assert any(f"{guard} is off" in text and f"has no {name}" in text for text in said), said
