"""Stamps the files of a sharded checkpoint as Lightning saves them, and checks FSDP's before it loads."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from keepstep._guards.elastic_resume import can_map, files, torn
from keepstep._patching import wrapped
from keepstep_lightning import _entry

_SAVE_SHARDS, _TRAINER_FILE = "_distributed_checkpoint_save", "meta.pt"


def _fsdp_module(strategy: Any) -> Any:
    """The module of FSDPStrategy or ModelParallelStrategy, if the strategy is one of them."""
    modules = (sys.modules.get(kind.__module__) for kind in type(strategy).__mro__)
    return next((module for module in modules if hasattr(module, _SAVE_SHARDS)), None)


def stamp_next_save(trainer: Any) -> None:
    """From `on_save_checkpoint`, which also runs after the session. The save itself removes the patch."""
    strategy, once = trainer.strategy, ExitStack()
    module = _fsdp_module(strategy)

    def save(original: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        with once:
            if module:
                stamp = partial(_save_shards, checkpoint, trainer.global_step)
                once.enter_context(wrapped(module, _SAVE_SHARDS, stamp))
            else:
                once.enter_context(torn.stamping_zero(strategy.deepspeed_engine))
            original(checkpoint, *args, **kwargs)

    if module or hasattr(strategy, "zero_stage_3"):
        once.enter_context(wrapped(strategy, "save_checkpoint", save))


def _save_shards(
    checkpoint: dict[str, Any], step: int, save: Callable[..., None], state: Any, path: Any
) -> None:
    _entry.add(checkpoint, shard_step=step)  # Lightning writes the rest of the checkpoint after the shards
    save(torn.stamped(state, step), path)


def check_before_loading(strategy: Any, cleanup: ExitStack) -> None:
    if _fsdp_module(strategy):
        cleanup.enter_context(wrapped(strategy, "load_checkpoint", partial(_load, strategy)))


def _load(strategy: Any, load: Callable[..., Any], path: Any, weights_only: bool | None = None) -> Any:
    chosen = Path(strategy.broadcast(path))

    def saved_step() -> tuple[str, object]:
        file = chosen / _TRAINER_FILE
        entry = files.mapped(file, weights_only).get(_entry.KEY) if can_map(file) else None
        step = entry.get("shard_step") if isinstance(entry, dict) else None
        return _TRAINER_FILE, step if type(step) is int else None

    if strategy.broadcast((chosen / ".metadata").is_file()):
        torn.check_distributed(chosen, saved_step)
    else:
        files.on_every_rank(lambda: chosen.is_file() and can_map(chosen) and files.check(chosen))
    return load(path, weights_only=weights_only)
