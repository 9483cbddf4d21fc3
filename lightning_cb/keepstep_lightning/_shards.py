"""Steps into the saving and loading of Lightning's sharded strategies.

A save that is cut short over an older one leaves a folder with shards of both. So each save stamps its
shards, and each load checks them. DeepSpeed's checkpoints are also loaded at any world size.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

from keepstep._patching import wrapped
from keepstep._session import shards
from keepstep_lightning._upstream import callbacks_of, loading_options, require_deepspeed, weights_only_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.strategies import DeepSpeedStrategy, Strategy


def is_deepspeed_strategy(strategy: "Strategy") -> TypeGuard["DeepSpeedStrategy"]:
    return hasattr(strategy, "zero_stage_3")


def _fsdp_module(strategy: "Strategy") -> ModuleType | None:
    """Returns the module of FSDPStrategy or of ModelParallelStrategy, if the strategy derives from one."""
    for base in type(strategy).__mro__:
        module = sys.modules.get(base.__module__)
        if hasattr(module, "_distributed_checkpoint_save"):
            return module
    return None


def stamp_next_save(trainer: "Trainer") -> None:
    """Call it from `on_save_checkpoint`, after which Lightning has the strategy write the checkpoint.

    The patch removes itself in that save, because a user may save when there is no job to remove it.
    """
    strategy = trainer.strategy
    is_sharded = _fsdp_module(strategy) is not None or is_deepspeed_strategy(strategy)
    if not (is_sharded and shards.stamps_shards(callbacks_of(trainer))):
        return
    patch = ExitStack()

    def save_stamped(
        save: Callable[..., None], checkpoint: dict[str, Any], *args: object, **kwargs: object
    ) -> None:
        with patch, _stamping(trainer, checkpoint):
            save(checkpoint, *args, **kwargs)

    patch.enter_context(wrapped(strategy, "save_checkpoint", save_stamped))


def _stamping(trainer: "Trainer", checkpoint: dict[str, Any]) -> AbstractContextManager[object]:
    """Lightning's FSDP strategies write the shards first, and then the rest of the `checkpoint` by itself."""

    def write_stamped(write: Callable[..., None], state: dict[str, object], path: Path) -> None:
        write(shards.stamped(state, checkpoint, trainer.global_step), path)

    strategy = trainer.strategy
    if module := _fsdp_module(strategy):
        return wrapped(module, "_distributed_checkpoint_save", write_stamped)
    assert is_deepspeed_strategy(strategy)
    return shards.stamping_zero(strategy.deepspeed_engine)


def take_over_loading(trainer: "Trainer", loader: shards.ShardLoader, patches: ExitStack) -> None:
    strategy = trainer.strategy
    if is_deepspeed_strategy(strategy):
        _DeepSpeedLoading(trainer, strategy, loader).install(patches)
    elif _fsdp_module(strategy):
        patches.enter_context(wrapped(strategy, "load_checkpoint", partial(_check_and_load, strategy)))


def _check_and_load(
    strategy: "Strategy",
    load: Callable[..., object],
    checkpoint_path: str | Path,
    weights_only: bool | None = None,
) -> object:
    """Lightning loads the path that rank 0 has, so that is the one to check. Collective."""
    path = Path(strategy.broadcast(checkpoint_path))
    is_sharded = strategy.broadcast((path / ".metadata").is_file())
    shards.check_fsdp(path, is_sharded, "meta.pt", weights_only)
    return load(checkpoint_path, **loading_options(load, weights_only))


class _DeepSpeedLoading:
    """Lightning loads in two calls: it opens the checkpoint, and later has the weights copied from it."""

    def __init__(self, trainer: "Trainer", strategy: "DeepSpeedStrategy", loader: shards.ShardLoader) -> None:
        self._trainer = trainer
        self._strategy = strategy
        self._loader = loader
        # It tells the second call whether the first has opened a single file of whole weights for ZeRO-3.
        self._is_whole = False

    def install(self, patches: ExitStack) -> None:
        strategy = self._strategy
        patches.enter_context(wrapped(strategy, "load_checkpoint", self._open_checkpoint))
        patches.enter_context(wrapped(strategy, "load_model_state_dict", self._load_weights))
        if strategy.zero_stage_3:
            require_deepspeed(strategy)
            patches.enter_context(wrapped(strategy, "model_sharded_context", self._before_building))
            patches.enter_context(wrapped(strategy, "setup", self._set_up))

    def _before_building(self, sharded_context: Callable[[], object]) -> object:
        """Lightning runs `configure_model` in this context, where `from_pretrained` must know of ZeRO-3.

        It cannot be told earlier. Lightning completes the config from the data loader, which the user's
        `setup` may have to prepare.
        """
        self._strategy._init_config_if_needed()
        self._tell_transformers()
        return sharded_context()

    def _set_up(self, setup: Callable[["Trainer"], None], trainer: "Trainer") -> None:
        """A module with no `configure_model` never enters that context, and `generate` must know too."""
        setup(trainer)
        if "transformers" in sys.modules:
            self._tell_transformers()

    def _tell_transformers(self) -> None:
        assert self._strategy.config is not None
        self._loader.tell_transformers(self._strategy.config)

    def _open_checkpoint(
        self, load: Callable[..., object], checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> object:
        """Rank 0 decides what kind of checkpoint it is, so that all ranks take one path. Collective."""
        strategy = self._strategy
        strict = self._trainer.lightning_module.strict_loading
        path = strategy.broadcast(checkpoint_path)
        is_file, is_folder = strategy.broadcast((Path(path).is_file(), Path(path, "checkpoint").is_dir()))
        self._is_whole = strategy.zero_stage_3 and not is_folder and (strategy.load_full_weights or is_file)
        if self._is_whole:
            return self._open_whole(path, strict, weights_only)
        if is_folder:
            state = self._loader.load_sharded(Path(path), self._trainer.state.fn == "fit", strict)
            if state is not None:
                return state
        return load(checkpoint_path, **loading_options(load, weights_only))

    def _open_whole(self, path: str | Path, strict: bool, weights_only: bool | None) -> object:
        """Maps the file into memory, unless it needs the user's own CheckpointIO or cannot be mapped."""
        checkpoint_io = self._strategy.checkpoint_io
        can_map = shards.can_map(path) and type(checkpoint_io).__name__ == "TorchCheckpointIO"
        read = None
        if not self._strategy.broadcast(can_map):
            options = loading_options(checkpoint_io.load_checkpoint, weights_only)
            read = partial(checkpoint_io.load_checkpoint, path, **options)
        weights_only = weights_only_of(checkpoint_io.load_checkpoint, weights_only)
        return self._loader.load_whole(path, read, self._trainer.local_rank, strict, weights_only)

    def _load_weights(
        self, load: Callable[..., None], checkpoint: Mapping[str, Any], strict: bool = True
    ) -> None:
        """The weights of a folder have been loaded with it, and its `checkpoint` may hold none."""
        if self._is_whole:
            self._loader.restore_whole(checkpoint["state_dict"], self._trainer.local_rank, strict)
        elif "state_dict" in checkpoint:
            load(checkpoint, strict=strict)
