"""ElasticResume: loads DeepSpeed checkpoints at any world size, and in little memory."""

import copy
import importlib
import os
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from keepstep._engines.zero_state import ZeroState
from keepstep._errors import ConfigurationError
from keepstep._guards.elastic_resume import files, restoring, torn, universal
from keepstep._guards.elastic_resume.shards import Shards
from keepstep._patching import replaced
from keepstep._report import say, with_argument
from keepstep._settings import Origin
from keepstep._suite import Guard, Run


class ElasticResume(Guard):
    def __init__(
        self,
        run: Run,
        origin: Origin,
        convert_dir: str | None = None,
        max_concurrent_loads: int | None = None,
    ) -> None:
        super().__init__(run, origin)
        self._convert_dir, self._at_once = convert_dir, max_concurrent_loads
        self._saved_batch: tuple[int, int, Any] | None = None
        self._is_restored = False

    def load_sharded(
        self, path: Path, fitting: bool, strict: bool, default_dir: Path
    ) -> dict[str, Any] | None:
        """Restores the engine, and returns the trainer's state. None if DeepSpeed can do it. Collective."""
        target, rank = ZeroState(self.run.wrapped()), dist.get_rank()
        if not target.is_plain():
            return None
        shards = files.on_every_rank(lambda: Shards(path, rank))
        if (
            not shards.trained
            or shards.header["mp_world_size"] > 1
            or not (fitting or 3 in (shards.stage, target.stage))
        ):
            return None
        is_alike = fitting and (shards.world, shards.stage) == (dist.get_world_size(), target.stage)
        is_alike &= not shards.removed
        needed = shards.files_of([rank] if is_alike else range(shards.world))
        files.on_every_rank(lambda: [files.check(file) for file in needed])
        torn.check_zero(shards)
        if fitting:
            config = shards.header["ds_config"]
            per_step = config.get("gradient_accumulation_steps", 1) * shards.world
            self._saved_batch = per_step, shards.world, config.get("train_micro_batch_size_per_gpu")
        if is_alike or (fitting and not target.trains):
            return None
        read = (
            universal.converted(shards, self._folder_for_copies(path, default_dir))
            if fitting
            else shards.read
        )

        def restore() -> dict[str, Any]:
            target.before_writing()
            restoring.restore_model(self.run.model, shards.module_state(rank), shards.shapes, read, strict)
            if fitting:
                restoring.restore_optimizer(self.run.model, target, shards, read)
                for counter in ("global_steps", "global_samples", "skipped_steps"):
                    setattr(target.engine, counter, shards.header[counter])
            return copy.deepcopy(shards.client_state(rank))  # nothing may keep the files mapped

        state = files.on_every_rank(restore)
        target.after_writing()
        if fitting:
            say(
                f"ElasticResume: resumed ZeRO-{shards.stage} on {shards.world} ranks "
                f"as ZeRO-{target.stage} on {dist.get_world_size()}."
            )
        return state

    def _folder_for_copies(self, source: Path, default: Path) -> Path:
        folder = Path(self._convert_dir or default)
        if folder.resolve().is_relative_to(source.resolve()):
            raise ConfigurationError(
                f"{folder} is inside the checkpoint, which is never changed. Choose a place outside it: "
                + with_argument(
                    "elastic_resume", "convert_dir", repr(str(source.parent / "keepstep_converted"))
                )
            )
        return folder

    def load_whole(
        self,
        path: Any,
        load: Callable[[], Any] | None,
        local_rank: int,
        strict: bool,
        weights_only: bool | None,
    ) -> Any:
        """Opens a single-file checkpoint for ZeRO-3, with `load` if it cannot be mapped. Collective."""
        self._is_restored = load is not None
        if load is None:
            return files.on_every_rank(lambda: files.mapped(Path(path), weights_only))

        def load_and_keep_a_share() -> dict[str, Any]:
            checkpoint = load()
            self._write_whole(checkpoint["state_dict"], strict)
            return {**checkpoint, "state_dict": {}, "optimizer_states": []}

        return files.in_turns(load_and_keep_a_share, local_rank, self._at_once or 1)

    def restore_whole(self, weights: Mapping[str, Any], local_rank: int, strict: bool) -> None:
        """Each rank copies only its own share. Collective."""
        if not self._is_restored:
            files.in_turns(lambda: self._write_whole(weights, strict), local_rank, self._at_once)
        target = ZeroState(self.run.wrapped())
        target.copy_weights_to_optimizer()  # or the first step would bring the old weights back
        target.after_writing()

    def _write_whole(self, weights: Mapping[str, Any], strict: bool) -> None:
        ZeroState(self.run.wrapped()).before_writing()
        restoring.restore_model(self.run.model, weights, {}, None, strict)

    def compare_batch_sizes(self, saved: object, per_rank: int | None) -> None:
        """`saved` is the global batch size that keepstep recorded, if it did."""
        if self._saved_batch is None:
            return
        (per_step, world, configured), self._saved_batch = self._saved_batch, None
        engine: Any = self.run.wrapped()
        now = self.global_batch_size(per_rank)
        if not isinstance(saved, int) and per_rank in (None, engine.train_micro_batch_size_per_gpu()):
            saved = configured and configured * per_step
        if isinstance(saved, int) and saved != now:
            say(f"ElasticResume: the global batch size changes from {saved} to {now}.")
        elif not isinstance(saved, int) and world != dist.get_world_size():
            say(f"ElasticResume: the global batch size is now {now}. The checkpoint does not tell its own.")

    def global_batch_size(self, per_rank: int | None) -> int:
        engine: Any = self.run.wrapped()
        batches = engine.gradient_accumulation_steps() * dist.get_world_size()
        return int((per_rank or engine.train_micro_batch_size_per_gpu()) * batches)

    def tell_transformers(self, config: Mapping[str, Any]) -> None:
        """It knows of ZeRO-3 only while such an object is alive."""
        try:
            integration = importlib.import_module("transformers.integrations.deepspeed")
            if not integration.is_deepspeed_zero3_enabled():
                self.cleanup.enter_context(replaced(integration, "_hf_deepspeed_config_weak_ref", None))
                self.cleanup.enter_context(replaced(self, "_alive", integration.HfDeepSpeedConfig(config)))
        except ImportError:  # of transformers, or of accelerate
            return


def can_map(path: Any) -> bool:
    """A damaged zip file counts, so that it is reported as one."""
    if not os.path.isfile(path):
        return "://" not in str(path)
    with open(path, "rb") as file:
        return zipfile.is_zipfile(path) or file.read(2) == b"PK"
