"""ElasticResume: loads DeepSpeed checkpoints at any world size, and in little memory."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from keepstep._engines.zero.state import ZeroState
from keepstep._guards import entry
from keepstep._guards.base import Guard
from keepstep._guards.elastic_resume import files, restoring, torn
from keepstep._guards.elastic_resume.shards import Shards
from keepstep._integrations import transformers
from keepstep._report import say


class ElasticResume(Guard):
    part = "global_batch_size"
    _batch_size: int | None = None
    _saved_batch_size: int | None = None
    _saved_config: tuple[int, int, Any] | None = None  # batches in a step, ranks, and the configured batch
    _is_restored = False

    def save(self, checkpoint: dict[str, Any]) -> int | None:
        return self._batch_size

    def is_whole(self, state: Any, checkpoint: dict[str, Any]) -> bool:
        return entry.is_count(state)

    def load(self, state: Any, checkpoint: dict[str, Any]) -> None:
        self._saved_batch_size = state

    def load_sharded(
        self, path: Path, fitting: bool, strict: bool, needs_frozen: bool = True
    ) -> dict[str, Any] | None:
        """Restores the engine, and returns the trainer's state. None if DeepSpeed can do it. Collective.

        A checkpoint of an adapter leaves out the frozen weights: pass `needs_frozen=False`.
        """
        target, rank = ZeroState(self.host.wrapped()), dist.get_rank()
        if not target.is_plain():
            return None
        shards = files.on_every_rank(lambda: Shards(path, rank))
        needs_help = fitting or 3 in (shards.stage, target.stage)
        if not (shards.trained and needs_help) or shards.header["mp_world_size"] > 1:
            return None
        is_alike = fitting and (shards.world, shards.stage) == (dist.get_world_size(), target.stage)
        is_alike &= not shards.removed
        needed = shards.files_of([rank] if is_alike else range(shards.world))
        files.on_every_rank(lambda: [files.check(file) for file in needed])
        torn.check_zero(shards)
        if fitting:
            config = shards.header["ds_config"]
            per_step = config.get("gradient_accumulation_steps", 1) * shards.world
            self._saved_config = per_step, shards.world, config.get("train_micro_batch_size_per_gpu")
        if is_alike or (fitting and not target.trains):
            return None
        target.probe()

        def restore() -> dict[str, Any]:
            target.before_writing()
            whole = shards.model_state(rank % shards.world)["module"]
            restoring.restore_model(self.host.model, whole, shards, strict, needs_frozen)
            if fitting:
                restoring.restore_optimizer(self.host.model, target, shards)
                for counter in ("global_steps", "global_samples", "skipped_steps"):
                    setattr(target.engine, counter, shards.header[counter])
            return copy.deepcopy(shards.client_state(rank))  # nothing may keep the files mapped

        state = files.on_every_rank(restore)
        target.after_writing()
        if fitting:
            before = f"ZeRO-{shards.stage} on {shards.world} ranks"
            say(f"ElasticResume: resumed {before} as ZeRO-{target.stage} on {dist.get_world_size()}.")
        return state

    def load_whole(self, path: Any, load: Any, local_rank: int, strict: bool, weights_only: Any) -> Any:
        """Opens a single-file checkpoint for ZeRO-3, with `load` if it cannot be mapped. Collective."""
        self._is_restored = load is not None
        if load is None:
            return files.on_every_rank(lambda: files.mapped(Path(path), weights_only))

        def load_and_keep_a_share() -> dict[str, Any]:
            checkpoint = load()
            self._write_whole(checkpoint["state_dict"], strict)
            return {**checkpoint, "state_dict": {}, "optimizer_states": []}

        return files.in_turns(load_and_keep_a_share, local_rank, self.options.max_concurrent_loads or 1)

    def restore_whole(self, weights: Mapping[str, Any], local_rank: int, strict: bool) -> None:
        """Each rank copies only its own share. Collective."""
        if not self._is_restored:
            at_once = self.options.max_concurrent_loads
            files.in_turns(lambda: self._write_whole(weights, strict), local_rank, at_once)
        ZeroState(self.host.wrapped()).after_writing(only_weights=True)

    def _write_whole(self, weights: Mapping[str, Any], strict: bool) -> None:
        ZeroState(self.host.wrapped()).before_writing()
        restoring.restore_model(self.host.model, weights, None, strict)

    def compare_batch_sizes(self, per_rank: int | None) -> None:
        """When training starts, with the loader's batch size."""
        engine: Any = self.host.wrapped()
        configured, saved = engine.train_micro_batch_size_per_gpu(), self._saved_batch_size
        batches = engine.gradient_accumulation_steps() * dist.get_world_size()
        now = self._batch_size = int((per_rank or configured) * batches)
        if self._saved_config is None:
            return
        (per_step, world, then), self._saved_config = self._saved_config, None
        if saved is None and per_rank in (None, configured):
            saved = then and then * per_step
        if isinstance(saved, int) and saved != now:
            say(f"ElasticResume: the global batch size changes from {saved} to {now}.")
        elif not isinstance(saved, int) and world != dist.get_world_size():
            say(f"ElasticResume: the global batch size is now {now}. The checkpoint does not tell its own.")

    def tell_transformers(self, config: Mapping[str, Any]) -> None:
        self.cleanup.enter_context(transformers.knowing_of_zero3(config))

    can_map = staticmethod(files.can_map)
    check_fsdp = staticmethod(torn.check_fsdp)
    stamped = staticmethod(torn.stamped)
    stamping_zero = staticmethod(torn.stamping_zero)
