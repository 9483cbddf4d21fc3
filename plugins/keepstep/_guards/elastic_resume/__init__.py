"""ElasticResume: loads DeepSpeed checkpoints at any world size, and in little memory.

DeepSpeed's own loader needs as many ranks as have saved, at the same stage. This guard maps the saved
files and has each rank copy the ranges that it now owns. It also refuses a damaged or torn checkpoint.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from keepstep._engines.zero.state import ZeroState
from keepstep._guards import entry
from keepstep._guards.base import Checkpoint, Guard
from keepstep._guards.elastic_resume import files, ranks, restoring, torn
from keepstep._guards.elastic_resume.shards import Shards
from keepstep._integrations import transformers
from keepstep._report import say

if TYPE_CHECKING:
    from keepstep._engines.zero.upstream import DeepSpeedEngine


class _SavedBatching(NamedTuple):
    """What the DeepSpeed config in a checkpoint tells of the global batch."""

    world_size: int
    accumulation_steps: int
    configured_batch_size: int | None  # for each rank. The loader may have had another.


class ElasticResume(Guard):
    """Its part of a checkpoint is the global batch size, so that a resume can tell the user of a change."""

    part = "global_batch_size"

    def set_up(self) -> None:
        self._batch_size: int | None = None
        self._saved_batch_size: int | None = None
        self._saved_batching: _SavedBatching | None = None  # until `compare_batch_sizes` has used it
        self._has_written_whole = False  # whether `load_whole` has left nothing for `restore_whole` to write

    def save(self, checkpoint: Checkpoint | None) -> int | None:
        return self._batch_size

    def is_whole(self, state: Any, checkpoint: Checkpoint) -> bool:
        return entry.is_count(state)

    def load(self, state: Any, checkpoint: Checkpoint | None) -> None:
        self._saved_batch_size = state

    # A checkpoint that DeepSpeed has written, in shards.

    def load_sharded(
        self, path: Path, fitting: bool, strict: bool, needs_frozen: bool = True
    ) -> dict[str, object] | None:
        """Restores the engine and returns the trainer's state, or None if DeepSpeed can do it. Collective.

        Unless the trainer is `fitting`, only the weights are restored. A checkpoint of an adapter leaves out
        the frozen weights, so pass `needs_frozen=False` for it.
        """
        target = ZeroState(self.host.wrapped())
        if not target.is_plain():
            return None
        shards = ranks.on_every_rank(partial(Shards, path, dist.get_rank()))
        # Before stage 3, the weights alone are whole in one file, and DeepSpeed loads those on any ranks.
        needs_shards = fitting or 3 in (shards.stage, target.stage)
        if not (shards.trained and needs_shards) or shards.header["mp_world_size"] > 1:
            return None

        has_same_layout = shards.world == dist.get_world_size() and shards.stage == target.stage
        deepspeed_can_load = fitting and has_same_layout and not shards.removed
        if deepspeed_can_load:
            needed = shards.files_of([dist.get_rank()])
        else:
            needed = shards.files_of(range(shards.world))
        ranks.on_every_rank(partial(_check_files, needed))
        torn.check_zero(shards)
        if fitting:
            self._saved_batching = _batching_of(shards)
        if deepspeed_can_load or (fitting and not target.trains):
            return None

        target.require_names()
        state = ranks.on_every_rank(
            partial(self._write_shards, target, shards, fitting, strict, needs_frozen)
        )
        target.after_writing()
        if fitting:
            before = f"ZeRO-{shards.stage} on {shards.world} ranks"
            say(f"ElasticResume: resumed {before} as ZeRO-{target.stage} on {dist.get_world_size()}.")
        return state

    def _write_shards(
        self, target: ZeroState, shards: Shards, fitting: bool, strict: bool, needs_frozen: bool
    ) -> dict[str, object]:
        """Writes this rank's share, and returns the trainer's state. It issues no collective."""
        rank = dist.get_rank()
        target.before_writing()
        whole = shards.model_state(rank % shards.world)["module"]
        restoring.restore_model(self.host.model, whole, shards, strict, needs_frozen)
        if fitting:
            restoring.restore_optimizer(self.host.model, target, shards)
            target.engine.global_steps = shards.header["global_steps"]
            target.engine.global_samples = shards.header["global_samples"]
            target.engine.skipped_steps = shards.header["skipped_steps"]
        return copy.deepcopy(shards.client_state(rank))  # Without the copy, the files would stay mapped.

    def compare_batch_sizes(self, per_rank: int | None) -> None:
        """Takes the loader's batch size when training starts, and says if a resume changes the global one."""
        engine: DeepSpeedEngine = self.host.wrapped()
        configured = engine.train_micro_batch_size_per_gpu()
        if not per_rank:
            per_rank = configured
        now = int(per_rank * engine.gradient_accumulation_steps() * dist.get_world_size())
        self._batch_size = now
        saved = self._saved_batching
        self._saved_batching = None
        if saved is None:
            return
        before = self._saved_batch_size
        # A save without keepstep has only its config, which is trusted if today's config matches the loader.
        if before is None and per_rank == configured and saved.configured_batch_size is not None:
            before = saved.configured_batch_size * saved.accumulation_steps * saved.world_size
        if isinstance(before, int):
            if before != now:
                say(f"ElasticResume: the global batch size changes from {before} to {now}.")
        elif saved.world_size != dist.get_world_size():
            say(f"ElasticResume: the global batch size is now {now}. The checkpoint does not tell its own.")

    # A checkpoint in a single file, for a model under ZeRO-3.

    def load_whole(
        self,
        path: str | Path,
        load: Callable[[], dict[str, Any]] | None,
        local_rank: int,
        strict: bool,
        weights_only: bool | None,
    ) -> dict[str, Any]:
        """Opens the checkpoint, and returns it for the trainer, who then calls `restore_whole`. Collective.

        Pass `load` for a file that cannot be mapped. It reads all weights into private memory, so the ranks
        of a node take turns, and each writes its share at once and lets the rest go.
        """
        self._has_written_whole = load is not None
        if load is None:
            return ranks.on_every_rank(partial(files.mapped, Path(path), weights_only))

        def load_and_keep_a_share() -> dict[str, Any]:
            checkpoint = load()
            self._write_whole(checkpoint["state_dict"], strict)
            return {**checkpoint, "state_dict": {}, "optimizer_states": []}

        at_once = self.options.max_concurrent_loads
        if not at_once:
            at_once = 1
        return ranks.in_turns(load_and_keep_a_share, local_rank, at_once)

    def restore_whole(self, weights: Mapping[str, Tensor], local_rank: int, strict: bool) -> None:
        """Has each rank copy only its own share of the weights. Collective."""
        if not self._has_written_whole:
            at_once = self.options.max_concurrent_loads
            ranks.in_turns(partial(self._write_whole, weights, strict), local_rank, at_once)
        ZeroState(self.host.wrapped()).after_writing(only_weights=True)

    def _write_whole(self, weights: Mapping[str, Tensor], strict: bool) -> None:
        ZeroState(self.host.wrapped()).before_writing()
        restoring.restore_model(self.host.model, weights, None, strict)

    # What else the adapters need around a load or a save.

    def tell_transformers(self, config: Mapping[str, object]) -> None:
        """Lets `from_pretrained` know that ZeRO-3 partitions the model as it is built."""
        self.cleanup.enter_context(transformers.knowing_of_zero3(config))

    can_map = staticmethod(files.can_map)
    check_fsdp = staticmethod(torn.check_fsdp)
    stamped = staticmethod(torn.stamped)
    stamping_zero = staticmethod(torn.stamping_zero)


def _check_files(paths: Iterable[Path]) -> None:
    for path in paths:
        files.check(path)


def _batching_of(shards: Shards) -> _SavedBatching:
    config = shards.header["ds_config"]
    return _SavedBatching(
        world_size=shards.world,
        accumulation_steps=config.get("gradient_accumulation_steps", 1),
        configured_batch_size=config.get("train_micro_batch_size_per_gpu"),
    )
