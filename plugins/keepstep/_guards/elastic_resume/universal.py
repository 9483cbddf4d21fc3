"""Converts shards to the layout of DeepSpeed's universal checkpoints: `zero/<parameter>/<state>.pt`.

DeepSpeed's own converter knows only Adam's states, and leaves out frozen parameters.
"""

import hashlib
import json
import math
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from keepstep._errors import CheckpointError
from keepstep._guards.elastic_resume import files
from keepstep._guards.elastic_resume.shards import WEIGHTS, Shards
from keepstep._report import say, warn

Read = Callable[[str, str, int, int], Tensor]
_MANIFEST = "keepstep.json"
_FORMAT = 1
_ABANDONED_SECONDS = 24 * 3600


def converted(shards: Shards, parent: Path) -> Read:
    """Reads from a converted copy under `parent`, made now if need be. Collective.

    Where that cannot be written or seen, it reads from the shards: slower with many, but nothing is lost.
    """
    shared = [(_name(shards), secrets.token_hex(4))]
    dist.broadcast_object_list(shared)
    target, partial = parent / shared[0][0], parent / f"{shared[0][0]}.partial-{shared[0][1]}"
    is_there: list[Any] = [_is_complete(target)]
    dist.broadcast_object_list(is_there)
    if not is_there[0]:
        try:
            files.on_every_rank(lambda: _write_share(shards, partial))
            files.on_every_rank(lambda: _publish(shards, partial, target) if dist.get_rank() == 0 else None)
            say(f"ElasticResume: converted the checkpoint into {target}. That copy is safe to delete.")
        except CheckpointError as error:
            shutil.rmtree(partial, ignore_errors=True)
            warn(f"ElasticResume could not convert into {parent}, so it reads the shards themselves. {error}")
    if not _is_complete(target):
        return shards.read

    def read(name: str, state: str, start: int, stop: int) -> Tensor:
        values: Tensor = files.mapped(target / _file(name, state), weights_only=True)["param"]
        return values.view(-1)[start:stop]

    return read


def _name(shards: Shards) -> str:
    """Changes whenever the source does."""
    facts = [
        (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)
        for path in shards.files_of(range(shards.world))
    ]
    return f"{shards.folder.parent.name}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


def _file(name: str, state: str) -> str:
    return f"zero/{name.replace('/', '%2F')}/{state}.pt"


def _contents(shards: Shards) -> Iterator[tuple[str, str]]:
    for name in shards.shapes:
        for state in [WEIGHTS, *(shards.states(name)[0] if name in shards.trained else ())]:
            yield name, state


def _write_share(shards: Shards, folder: Path) -> None:
    for name, state in list(_contents(shards))[dist.get_rank() :: dist.get_world_size()]:
        path, shape = folder / _file(name, state), shards.shapes[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            torch.save({"param": shards.read(name, state, 0, math.prod(shape)).view(shape)}, file)
            file.flush()
            os.fsync(file.fileno())


def _publish(shards: Shards, partial: Path, target: Path) -> None:
    """The rename is what makes a conversion count, so a kill before it leaves nothing that looks whole."""
    sizes = {(path := _file(*item)): (partial / path).stat().st_size for item in _contents(shards)}
    (partial / _MANIFEST).write_text(json.dumps({"version": _FORMAT, "sizes": sizes}))
    if _is_complete(target):  # another job was quicker
        shutil.rmtree(partial)
        return
    shutil.rmtree(target, ignore_errors=True)
    partial.rename(target)
    for other in target.parent.iterdir():
        if (
            other.name.startswith(f"{target.name}.partial-")
            and time.time() - other.stat().st_mtime > _ABANDONED_SECONDS
        ):
            shutil.rmtree(other, ignore_errors=True)


def _is_complete(folder: Path) -> bool:
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        sizes = manifest["sizes"].items()
        return manifest["version"] == _FORMAT and all(
            (folder / path).stat().st_size == size for path, size in sizes
        )
    except (OSError, ValueError, KeyError):
        return False
