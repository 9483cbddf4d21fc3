"""The device that the tests train on: the CPU, or the simulated CUDA device if TEST_DEVICE=simulated."""

import os

import torch

from support.ranks import rank

IS_SIMULATED = os.environ.get("TEST_DEVICE") == "simulated"
if IS_SIMULATED:
    TYPE = "cuda"
    BACKEND = "nccl"
else:
    TYPE = "cpu"
    BACKEND = "gloo"


def own() -> torch.device:
    """This rank's device."""
    if IS_SIMULATED:
        return torch.device("cuda", rank())
    return torch.device("cpu")


def random_states() -> list[torch.Tensor]:
    """The states of the host's generator and, if there is one, of this rank's device's."""
    states = [torch.get_rng_state()]
    if IS_SIMULATED:
        states.append(torch.cuda.get_rng_state(own()))
    return states
