"""Refuses a sharded checkpoint whose files come from different saves, as after a kill in mid-overwrite.

Each of those files is whole, so they would load with no error, and mix the weights of two steps.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from keepstep._engines.zero.state import ZeroState
from keepstep._errors import CheckpointError
from keepstep._guards import entry
from keepstep._guards.elastic_resume import files, ranks
from keepstep._guards.elastic_resume.shards import Shards
from keepstep._patching import wrapped
from keepstep._report import listing

if TYPE_CHECKING:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    from keepstep._engines.zero.upstream import DeepSpeedEngine

# Neither a ZeRO optimizer's file nor a torch.distributed.checkpoint file tells its step, so a save adds this.
STAMP = "keepstep_step"


class _Count(NamedTuple):
    """What one file says of the progress of training. All counts of one kind must agree."""

    kind: str
    file: str
    value: int | None


def stamping_zero(engine: DeepSpeedEngine) -> AbstractContextManager[None]:
    """Surrounds DeepSpeed's save, and adds the step to each rank's optimizer file."""
    if not ZeroState(engine).trains:
        return nullcontext()

    def stamped_state(state_dict: Callable[[], dict[str, object]]) -> dict[str, object]:
        return state_dict() | {STAMP: engine.global_steps}

    return wrapped(engine.optimizer, "state_dict", stamped_state)


def stamped(state: Mapping[str, object], checkpoint: dict[str, Any], step: int) -> dict[str, object]:
    """Adds the step to what torch.distributed.checkpoint saves, and to the trainer's own `checkpoint`.

    Each rank uses a key of its own, since torch writes a key that only one rank has to that rank's file.
    """
    checkpoint[entry.KEY] = {**checkpoint.get(entry.KEY, {}), **entry.write({"shard_step": step})}
    return {**state, STAMP: {str(dist.get_rank()): step}}


def check_zero(shards: Shards) -> None:
    """Raises on all ranks if a ZeRO checkpoint is torn. Collective."""
    _compare(shards.folder, partial(_counts_of_zero, shards))


def _counts_of_zero(shards: Shards) -> Iterator[_Count]:
    """The ranks share out the files, so that at the saved world size each reads only its own."""
    for rank in range(dist.get_rank(), shards.world, dist.get_world_size()):
        optimizer_file = shards.optimizer_file(rank).name
        state = shards.optimizer_state(rank)
        yield _Count("step", shards.model_file(rank).name, int(shards.model_state(rank)["global_steps"]))
        # A save without keepstep has no stamp. Most optimizers count steps too, though, and a mix of files
        # with and without a stamp is torn.
        yield _Count("optimizer step", optimizer_file, _optimizer_step(state))
        yield _Count("stamped step", optimizer_file, state.get(STAMP))
        if STAMP in state:
            yield _Count("step", optimizer_file, state[STAMP])


def _optimizer_step(state: Mapping[str, object]) -> int | None:
    """Torch's optimizers count steps for each parameter, and some fused ones for each group."""
    inner = state.get("optimizer_state_dict", state.get("base_optimizer_state"))
    if not isinstance(inner, dict):
        return None
    owners = [*inner["state"].values(), *inner["param_groups"]]
    return max((int(owner["step"]) for owner in owners if "step" in owner), default=None)


def check_fsdp(path: Path, is_sharded: bool, trainer_file: str, weights_only: bool | None) -> None:
    """Raises on all ranks if an FSDP checkpoint is torn or truncated. Collective.

    It is a single file, or a folder of torch.distributed.checkpoint that also holds the `trainer_file`.
    """
    if is_sharded:
        _compare(path, partial(_counts_of_fsdp, path, trainer_file, weights_only))
    else:
        ranks.on_every_rank(partial(_check_single_file, path))


def _check_single_file(path: Path) -> None:
    if path.is_file() and files.can_map(path):
        files.check(path)


def _counts_of_fsdp(folder: Path, trainer_file: str, weights_only: bool | None) -> Iterator[_Count]:
    """The ranks share out the files, and rank 0 also reads the trainer's."""
    # The import is slow, and only this kind of checkpoint needs it.
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    with files.reading(folder / ".metadata"):
        places = FileSystemReader(folder).read_metadata().storage_data
    sizes: dict[str, int] = {}
    for place in places.values():
        sizes[place.relative_path] = max(sizes.get(place.relative_path, 0), place.offset + place.length)
    share = sorted(sizes)[dist.get_rank() :: dist.get_world_size()]
    # With node-local storage a rank has only some of the files. Torch's loader names one that it lacks.
    own = {name for name in share if (folder / name).exists()}
    for name in own:
        _check_size(folder / name, sizes[name])
    for index, place in places.items():
        if index.fqn.startswith(f"{STAMP}.") and place.relative_path in own:
            path = folder / place.relative_path
            yield _Count("step", path.name, _read_stamp(path, place))
    if dist.get_rank() == 0 and files.can_map(folder / trainer_file):
        saved = files.mapped(folder / trainer_file, weights_only).get(entry.KEY)
        if isinstance(saved, dict) and type(saved.get("shard_step")) is int:
            yield _Count("step", trainer_file, saved["shard_step"])


def _check_size(path: Path, expected: int) -> None:
    size = path.stat().st_size
    if size != expected:
        raise CheckpointError(f"{path} is truncated, or from another save: {size} bytes, not {expected}.")


def _read_stamp(path: Path, place: _StorageInfo) -> int:
    with files.reading(path), path.open("rb") as file:
        file.seek(place.offset)
        step: int = torch.load(io.BytesIO(file.read(place.length)), weights_only=True)
    return step


def _compare(folder: Path, read_own: Callable[[], Iterator[_Count]]) -> None:
    """Raises on all ranks unless the counts that they read agree. Collective."""
    own = ranks.on_every_rank(lambda: list(read_own()))
    files_by_kind: dict[str, dict[int | None, set[str]]] = {}
    for counts in ranks.gathered(own):
        for count in counts:
            files_by_kind.setdefault(count.kind, {}).setdefault(count.value, set()).add(count.file)
    for kind, files_by_value in files_by_kind.items():
        if len(files_by_value) > 1:
            lines = [f"The files in {folder} are from different saves:"]
            lines += [
                f"  {kind} {value}: {listing(sorted(names), 3)}" for value, names in files_by_value.items()
            ]
            lines.append("Resume from another checkpoint.")
            raise CheckpointError("\n".join(lines))
