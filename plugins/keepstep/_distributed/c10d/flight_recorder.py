"""Asks torch's Flight Recorder, which alone knows how far a device has come."""

import pickle
import threading
from typing import NamedTuple

import torch

_DUMPS = ("_dump_nccl_trace", "_dump_xccl_trace", "_dump_fr_trace")  # the last is gloo's
_SECONDS = 0.5


class Unfinished(NamedTuple):
    text: str  # such as "all_reduce of [1024]"
    has_started: bool  # NCCL tells only with TORCH_NCCL_ENABLE_TIMING=1
    frames: list[tuple[str, int, str]]  # of the call, from the innermost: file, line, function


def oldest_unfinished() -> Unfinished | None:
    """None if all collectives have finished, or the recorder is off or does not answer."""
    found: list[Unfinished] = []
    # A dump queries the device's events, which can block for as long as the driver does.
    thread = threading.Thread(target=lambda: found.extend(_read()), name="keepstep-recorder", daemon=True)
    thread.start()
    thread.join(_SECONDS)
    return found[0] if found else None


def _read() -> list[Unfinished]:
    dumps = filter(None, (getattr(torch._C._distributed_c10d, name, None) for name in _DUMPS))
    entries = [each for dump in dumps for each in pickle.loads(dump(True, True, True)).get("entries", ())]
    return [
        Unfinished(
            f"{entry['profiling_name'].partition(':')[2]} of {next(iter(entry['input_sizes']), [])}",
            entry["state"] == "started",
            [(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames", ())],
        )
        for entry in sorted(entries, key=lambda entry: entry["time_created_ns"])
        if not entry["retired"]
    ]
