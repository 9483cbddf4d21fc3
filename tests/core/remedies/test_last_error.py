"""When no remedy is enough, the error says where memory has gone."""

import re
from functools import partial

import pytest
import torch

import keepstep
from keepstep._remedies import host_memory
from keepstep.loop import Guarded
from support import losses


def last_error(keeps):
    model = losses.Model()
    optimizer = torch.optim.Adam(model.parameters())
    kept = []
    with pytest.raises(keepstep.OutOfMemoryError) as stopped, Guarded(model, optimizer) as guarded:
        for step in range(9):
            guarded.backward(
                partial(losses.limited(losses.labels, 0 if step == 8 else 8), model), losses.batch(step)
            )
            guarded.step()
            kept.append(torch.zeros(keeps))
            if step == 4:
                guarded.state_dict()
    return str(stopped.value)


@pytest.mark.own_process
def test_it_names_the_step_the_batch_the_memory_the_remedies_and_the_checkpoint():
    told = last_error(())
    assert re.match(r"Out of memory in training at step 9 on rank 0.*\n.*batch\['ids'\] \(8, 24\)", told)
    assert re.search(r"weights 13.6 KiB, gradients 0 B, optimizer state 27.\d KiB, activations", told)
    assert re.search("(?s)the state_dict.. of step 5.*A retry.*Recomputing all.*not split.*to the host", told)
    assert "has grown" not in told


@pytest.mark.own_process
def test_it_says_that_memory_has_grown_and_in_which_tensors():
    told = last_error((1000, 1001))
    assert re.search(
        r"has grown, from .* at step 2 to .* at step 9\. 8 tensors of shapes such as \(1000, 1001\)", told
    )


@pytest.mark.parametrize(("limit", "spare_gib"), [("max", 50 - 6.4), (str(10 * 2**30), 10 - 7 + 1 - 1)])
def test_the_host_has_as_much_room_as_the_machine_and_the_container_both_have(
    limit, spare_gib, tmp_path, monkeypatch
):
    files = {"meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable: {50 * 2**20} kB\nHugePages_Total: 0\n"}
    files |= {
        "memory.max": limit,
        "memory.current": str(7 * 2**30),
        "memory.stat": f"inactive_file {2**30}\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host_memory, "_CONTAINERS", [(tmp_path, *host_memory._CONTAINERS[0][1:])])
    assert host_memory.spare_bytes() == pytest.approx(spare_gib * 2**30)
