"""Routes the loading of Lightning's DeepSpeedStrategy through ElasticResume."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from keepstep._guards.elastic_resume import ElasticResume, can_map
from keepstep._patching import wrapped


class Resuming:
    def __init__(self, trainer: Any, guard: ElasticResume, cleanup: ExitStack) -> None:
        self.saved_batch_size: object = None
        self.batch_size: int | None = None
        self._trainer, self._strategy, self._guard = trainer, trainer.strategy, guard
        self._is_whole = False
        cleanup.enter_context(wrapped(self._strategy, "load_checkpoint", self._load))
        cleanup.enter_context(wrapped(self._strategy, "load_model_state_dict", self._load_weights))
        if self._strategy.zero_stage_3:
            # Not earlier: the config is completed from the data loader, which `setup` may have to prepare.
            cleanup.enter_context(wrapped(self._strategy, "model_sharded_context", self._before_building))
            cleanup.enter_context(wrapped(self._strategy, "setup", self._after_building))

    def _before_building(self, context: Callable[[], Any]) -> Any:
        self._strategy._init_config_if_needed()
        self._guard.tell_transformers(self._strategy.config)
        return context()

    def _after_building(self, setup: Callable[[Any], None], trainer: Any) -> None:
        setup(trainer)
        if "transformers" in sys.modules:
            self._guard.tell_transformers(self._strategy.config)

    def _load(self, load: Callable[..., Any], path: Any, weights_only: bool | None = None) -> Any:
        trainer, strategy = self._trainer, self._strategy
        strict, chosen = trainer.lightning_module.strict_loading, strategy.broadcast(path)
        is_file, is_folder = strategy.broadcast(
            (Path(chosen).is_file(), (Path(chosen) / "checkpoint").is_dir())
        )
        self._is_whole = strategy.zero_stage_3 and not is_folder and (strategy.load_full_weights or is_file)
        if self._is_whole:
            is_ours = can_map(chosen) and type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO"
            read = partial(strategy.checkpoint_io.load_checkpoint, chosen, weights_only=weights_only)
            how = None if strategy.broadcast(is_ours) else read
            return self._guard.load_whole(chosen, how, trainer.local_rank, strict, weights_only)
        copies = Path(trainer.default_root_dir) / "keepstep_converted"
        state = (
            self._guard.load_sharded(Path(chosen), trainer.state.fn == "fit", strict, copies)
            if is_folder
            else None
        )
        return load(path, weights_only=weights_only) if state is None else state

    def _load_weights(self, load: Callable[..., None], checkpoint: Any, strict: bool = True) -> None:
        if self._is_whole:
            self._guard.restore_whole(checkpoint["state_dict"], self._trainer.local_rank, strict)
        elif "state_dict" in checkpoint:
            load(checkpoint, strict=strict)

    def training_started(self) -> None:
        per_rank = getattr(self._trainer.train_dataloader, "batch_size", None)
        self.batch_size = self._guard.global_batch_size(per_rank)
        self._guard.compare_batch_sizes(self.saved_batch_size, per_rank)
