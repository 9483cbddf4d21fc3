"""One rank's part of a case, in a plain loop or under a trainer."""

import contextlib
import importlib.util
import os

import torch.distributed as dist

import cases
from keepstep import HangError, NonFiniteError, UnsupportedError
from keepstep.loop import Guarded
from memory_limit import headroom
from support import engines, ranks, toy

ENGINES = ["ddp", "fsdp1", "fsdp2"]


def plain_loop(net, engine, placement, device):
    dist.init_process_group("nccl" if placement.gpus else "gloo")
    model, optimizer = engines.wrap(engine, net.to(device))
    with Guarded(model, optimizer, **net.case.options) as guarded:
        for step in range(cases.STEPS):
            guarded.backward(lambda x: toy.error(model(x), x), toy.batch(step).to(device))
            guarded.step()
            net.after_step(device)
    return engines.full_weights(model)


LOOPS = {"plain": plain_loop}
if importlib.util.find_spec("lightning"):
    from lightning_loop import lightning_loop

    LOOPS["lightning"] = lightning_loop
with contextlib.suppress(ImportError, UnsupportedError):
    from keepstep_transformers._upstream import probe
    from transformers_loop import transformers_loop

    probe()
    LOOPS["transformers"] = transformers_loop


def train(loop, engine, name, placement, folder):
    os.chdir(folder)  # for HangReport's file
    case, device = cases.CASES[name], placement.claim_device()
    net, is_limited = cases.FaultyNet(case), case.workspace_in and ranks.rank() == cases.FAULTY_RANK
    with headroom(cases.HEADROOM_MB, device) if is_limited else contextlib.nullcontext():
        try:
            weights = LOOPS[loop](net, engine, placement, device)
        except NonFiniteError:
            cases.check_finite(net)
            raise
        except HangError:
            if name == "save-after-abort":
                cases.check_saving(net, device)
            raise
    distance = cases.distance_from_reference(weights, case, placement.world, device)
    return cases.Report(distance, net.allocation_failures)
