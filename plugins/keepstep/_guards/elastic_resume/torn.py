"""Refuses a sharded checkpoint whose files come from different saves, as after a kill in mid-overwrite."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from keepstep._engines.zero.state import ZeroState
from keepstep._errors import CheckpointError
from keepstep._guards import entry
from keepstep._guards.elastic_resume import files
from keepstep._guards.elastic_resume.shards import Shards
from keepstep._patching import wrapped
from keepstep._report import listing

# Neither a ZeRO optimizer's file nor a torch.distributed.checkpoint file tells its step, so we add it.
STAMP = "keepstep_step"
Fact = tuple[str, str, object]  # what is counted, a file's name, and the count in that file


def stamping_zero(engine: Any) -> AbstractContextManager[None]:
    """Around DeepSpeed's save."""
    if not ZeroState(engine).trains:
        return nullcontext()
    return wrapped(engine.optimizer, "state_dict", lambda state: state() | {STAMP: engine.global_steps})


def stamped(state: Mapping[str, Any], checkpoint: dict[str, Any], step: int) -> dict[str, Any]:
    """For torch.distributed.checkpoint, which writes a key that only one rank has to that rank's file."""
    entry.add(checkpoint, {"shard_step": step})  # the rest of the checkpoint is written after the shards
    return {**state, STAMP: {str(dist.get_rank()): step}}


def check_zero(shards: Shards) -> None:
    """Collective. The ranks share out the files, and at the saved world size each reads only its own."""

    def facts() -> Iterator[Fact]:
        for rank in range(dist.get_rank(), shards.world, dist.get_world_size()):
            name, state = shards.optimizer_file(rank).name, shards.optimizer_state(rank)
            yield "step", shards.model_file(rank).name, int(shards.model_state(rank)["global_steps"])
            yield "optimizer step", name, _optimizer_step(state)
            yield "stamped step", name, state.get(STAMP)
            if STAMP in state:
                yield "step", name, state[STAMP]

    _compare(shards.folder, facts)


def _optimizer_step(state: Mapping[str, Any]) -> int | None:
    inner = state.get("optimizer_state_dict", state.get("base_optimizer_state"))
    owners = [*inner["state"].values(), *inner["param_groups"]] if isinstance(inner, dict) else []
    return max((int(owner["step"]) for owner in owners if "step" in owner), default=None)


def check_fsdp(folder: Path, is_sharded: bool, trainer_file: str, weights_only: bool | None) -> None:
    """For a single file, or for torch.distributed.checkpoint beside the trainer's own file. Collective."""
    if not is_sharded:
        files.on_every_rank(lambda: folder.is_file() and files.can_map(folder) and files.check(folder))
        return
    from torch.distributed.checkpoint import FileSystemReader  # type: ignore[attr-defined]

    def facts() -> Iterator[Fact]:
        with files.reading(folder / ".metadata"):
            places = FileSystemReader(folder).read_metadata().storage_data
        sizes: dict[str, int] = {}
        for place in places.values():
            sizes[place.relative_path] = max(sizes.get(place.relative_path, 0), place.offset + place.length)
        # With node-local storage a rank has only some of the files. The loader names one that it lacks.
        share = sorted(sizes)[dist.get_rank() :: dist.get_world_size()]
        own = {name for name in share if (folder / name).exists()}
        for name in own:
            if (size := (folder / name).stat().st_size) != sizes[name]:
                problem = f"is truncated, or from another save: {size} bytes, not {sizes[name]}"
                raise CheckpointError(f"{folder / name} {problem}.")
        for index, place in places.items():
            if index.fqn.startswith(f"{STAMP}.") and place.relative_path in own:
                with files.reading(path := folder / place.relative_path), path.open("rb") as file:
                    file.seek(place.offset)
                    step = torch.load(io.BytesIO(file.read(place.length)), weights_only=True)
                yield "step", path.name, step
        if dist.get_rank() == 0 and files.can_map(folder / trainer_file):
            saved = files.mapped(folder / trainer_file, weights_only).get(entry.KEY)
            if isinstance(saved, dict) and type(saved.get("shard_step")) is int:
                yield "step", trainer_file, saved["shard_step"]

    _compare(folder, facts)


def _compare(folder: Path, own_facts: Callable[[], Iterator[Fact]]) -> None:
    everyones = files.gathered(files.on_every_rank(lambda: list(own_facts())))
    found: dict[str, dict[object, set[str]]] = {}
    for kind, name, count in (fact for facts in everyones for fact in facts):
        found.setdefault(kind, {}).setdefault(count, set()).add(name)
    for kind, by_count in found.items():
        if len(by_count) > 1:
            lines = [f"  {kind} {count}: {listing(sorted(names), 3)}" for count, names in by_count.items()]
            headline = f"The files in {folder} are from different saves:"
            raise CheckpointError("\n".join([headline, *lines, "Resume from another checkpoint."]))
