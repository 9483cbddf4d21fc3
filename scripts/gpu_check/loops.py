"""The loops that can run here, and one rank's part of a case under one of them."""

import contextlib
import importlib
import os

import processes
from cases import FAULTY_RANK, STEPS, STEPS_BEFORE_SAVING, Report
from faulty_net import HEADROOM_MB, FaultyNet
from keepstep import CheckpointError, HangError, NonFiniteError
from memory_limit import headroom
from reference import distance_from_reference

LOOPS = ["plain", "lightning", "transformers"]


def load(loop):
    """Returns the loop's `fit`. It raises if the loop's library is missing or unsupported."""
    return importlib.import_module(f"{loop}_loop").fit


def train(loop, engine, case, placement, folder, is_resumed=False):
    os.chdir(folder)  # Checkpoints and HangReport's file go there.
    device = placement.claim_device()
    # A resumed job starts from other weights, so that it fails unless it loads the saved ones.
    net = FaultyNet(case, seed=int(is_resumed))
    if is_resumed:
        net.step = STEPS_BEFORE_SAVING

    with contextlib.ExitStack() as limits:
        if case.workspace_in and processes.rank() == FAULTY_RANK:
            limits.enter_context(headroom(HEADROOM_MB, device))
        try:
            weights = load(loop)(net, engine, placement, device, is_resumed)
        except NonFiniteError:
            check_finite(net)
            raise
        except HangError:
            if case.checks_saving:
                check_saving(net, device)
            raise
    assert net.step == STEPS, f"the job has ended after {net.step} steps of {STEPS}"
    return Report(distance_from_reference(weights, case, placement.world, device), net.failures.count)


def check_saving(net, device):
    """Only NCCL leaves results unfinished after an abort, so only there a save must be refused."""
    try:
        net.head.state_dict()
    except CheckpointError:
        assert device.type != "cpu", "a save was refused under gloo"
    else:
        assert device.type == "cpu", "weights can be saved after an abort"


def check_finite(net):
    for parameter in net.parameters():
        shard = getattr(parameter, "_local_tensor", parameter)
        assert shard.isfinite().all(), "a NaN has reached the weights"
