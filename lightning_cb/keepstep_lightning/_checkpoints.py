"""Routes the saving and loading of Lightning's sharded strategies through the session."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from keepstep._patching import wrapped
from keepstep._session import Event, Session, remembered_state, shards

_KEY = "keepstep"
_SAVE_SHARDS = "_distributed_checkpoint_save"


def _fsdp_module(strategy: Any) -> Any:
    """The module of FSDPStrategy or ModelParallelStrategy, if the strategy is one of them."""
    modules = (sys.modules.get(kind.__module__) for kind in type(strategy).__mro__)
    return next((module for module in modules if hasattr(module, _SAVE_SHARDS)), None)


def _loader_states(checkpoint: dict[str, Any]) -> Any:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")


def load(session: Session, checkpoint: dict[str, Any]) -> None:
    session.load_state_dict(checkpoint.get(_KEY, {}), loader_states=_loader_states(checkpoint))


def save(trainer: Any, job: Any, checkpoint: dict[str, Any]) -> None:
    """From `on_save_checkpoint`, which also runs after the session. The save itself removes the patches."""
    if job:
        job.session.emit(Event.BEFORE_SAVING)
        # After an exception the peers may not be saving, and the place takes all ranks.
        with_position = (
            job.resume is not None and "optimizer_states" in checkpoint and not trainer.interrupted
        )
        entry = job.session.state_dict(with_position=with_position, loader_states=_loader_states(checkpoint))
    else:
        entry = remembered_state(trainer.lightning_module)
    if entry:
        checkpoint[_KEY] = {**checkpoint.get(_KEY, {}), **entry}
    strategy, module, once = trainer.strategy, _fsdp_module(trainer.strategy), ExitStack()

    def save_files(original: Any, saved: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        def save_shards(write: Any, state: Any, path: Any) -> None:
            write(shards.stamped(state, saved, trainer.global_step), path)

        stamping = wrapped(module, _SAVE_SHARDS, save_shards) if module else None
        with once, stamping or shards.stamping_zero(strategy.deepspeed_engine):
            original(saved, *args, **kwargs)

    is_sharded = module or hasattr(strategy, "zero_stage_3")
    if is_sharded and shards.stamps_shards(trainer.callbacks):
        once.enter_context(wrapped(strategy, "save_checkpoint", save_files))


class Loading:
    def __init__(self, trainer: Any, loader: shards.ShardLoader, patches: ExitStack) -> None:
        self._trainer, self._strategy, self._loader, self._is_whole = trainer, trainer.strategy, loader, False
        wrappers: Any = {"load_checkpoint": self._load_fsdp} if _fsdp_module(self._strategy) else {}
        if hasattr(self._strategy, "zero_stage_3"):
            wrappers = {"load_checkpoint": self._load_zero, "load_model_state_dict": self._load_weights}
        if getattr(self._strategy, "zero_stage_3", False):
            # Not earlier: the config is completed from the data loader, which `setup` may have to prepare.
            wrappers |= {"model_sharded_context": self._before_building, "setup": self._after_building}
        for name, wrapper in wrappers.items():
            patches.enter_context(wrapped(self._strategy, name, wrapper))

    def _before_building(self, context: Any) -> Any:
        self._strategy._init_config_if_needed()
        self._loader.tell_transformers(self._strategy.config)
        return context()

    def _after_building(self, setup: Any, trainer: Any) -> None:
        setup(trainer)
        if "transformers" in sys.modules:
            self._loader.tell_transformers(self._strategy.config)

    def _load_fsdp(self, load: Any, path: Any, weights_only: bool | None = None) -> Any:
        chosen = Path(self._strategy.broadcast(path))
        is_sharded = self._strategy.broadcast((chosen / ".metadata").is_file())
        shards.check_fsdp(chosen, is_sharded, "meta.pt", weights_only)
        return load(path, weights_only=weights_only)

    def _load_zero(self, load: Any, path: Any, weights_only: bool | None = None) -> Any:
        trainer, strategy, loader = self._trainer, self._strategy, self._loader
        strict, chosen = trainer.lightning_module.strict_loading, strategy.broadcast(path)
        is_file, is_folder = strategy.broadcast((Path(chosen).is_file(), Path(chosen, "checkpoint").is_dir()))
        self._is_whole = strategy.zero_stage_3 and not is_folder and (strategy.load_full_weights or is_file)
        if self._is_whole:
            is_plain = shards.can_map(chosen) and type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO"
            read = partial(strategy.checkpoint_io.load_checkpoint, chosen, weights_only=weights_only)
            how = None if strategy.broadcast(is_plain) else read
            return loader.load_whole(chosen, how, trainer.local_rank, strict, weights_only)
        state = loader.load_sharded(Path(chosen), trainer.state.fn == "fit", strict) if is_folder else None
        return load(path, weights_only=weights_only) if state is None else state

    def _load_weights(self, load: Any, checkpoint: Any, strict: bool = True) -> None:
        if self._is_whole:
            self._loader.restore_whole(checkpoint["state_dict"], self._trainer.local_rank, strict)
        elif "state_dict" in checkpoint:
            load(checkpoint, strict=strict)
