"""Asks torch's Flight Recorder, which alone knows how far a device has come in its collectives."""

import pickle
import threading
from typing import NamedTuple

import torch

# These are the recorders of NCCL, XCCL and gloo. A build of torch has only some of them.
_DUMPS = ("_dump_nccl_trace", "_dump_xccl_trace", "_dump_fr_trace")
_PATIENCE_SECONDS = 0.5


class RecordedFrame(NamedTuple):
    file: str
    line: int
    function: str


class Unfinished(NamedTuple):
    """A collective that the host has issued and the device has not finished."""

    text: str  # An example is "all_reduce of [1024]".
    has_started: bool  # NCCL tells this only with TORCH_NCCL_ENABLE_TIMING=1.
    frames: list[RecordedFrame]  # The stack of the call begins with its innermost frame.


def oldest_unfinished() -> Unfinished | None:
    """Returns None if all collectives have finished, or if the recorder is off or does not answer."""
    found: list[Unfinished] = []
    # A dump queries the device's events, which can block for as long as the driver does.
    thread = threading.Thread(target=lambda: found.extend(_read()), name="keepstep-recorder", daemon=True)
    thread.start()
    thread.join(_PATIENCE_SECONDS)
    if not found:
        return None
    return found[0]


def _read() -> list[Unfinished]:
    entries = []
    for name in _DUMPS:
        dump = getattr(torch._C._distributed_c10d, name, None)
        if dump is not None:
            # The flags ask for the collectives, for their stacks, and for only those that are active.
            entries += pickle.loads(dump(True, True, True)).get("entries", ())

    unfinished = []
    for entry in sorted(entries, key=lambda entry: entry["time_created_ns"]):
        if entry["retired"]:
            continue
        kind = entry["profiling_name"].partition(":")[2]
        shape: list[int] = next(iter(entry["input_sizes"]), [])
        frames = [
            RecordedFrame(each["filename"], each["line"], each["name"]) for each in entry.get("frames", ())
        ]
        unfinished.append(Unfinished(f"{kind} of {shape}", entry["state"] == "started", frames))
    return unfinished
