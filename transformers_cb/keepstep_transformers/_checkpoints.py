"""keepstep's file in a checkpoint's folder, and the loading of ZeRO's and FSDP1's shards."""

import os
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from transformers import trainer as trainer_module
from transformers import trainer_jit_checkpoint
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from keepstep._patching import replaced, wrapped
from keepstep._session import Event, Session, shards, warn
from keepstep_transformers._data import TrainingData
from keepstep_transformers._host import TrainerHost
from keepstep_transformers._position import Position
from keepstep_transformers._resume import Resume

FILE = "keepstep.pt"
_KEY = "keepstep"


class Checkpoints:
    def __init__(
        self, host: TrainerHost, session: Session, data: TrainingData, resumed: str | None, patches: ExitStack
    ) -> None:
        self._host = host
        self._trainer = trainer = host.trainer
        self._session = session
        self._loader = session.shards
        saved = _read(Path(resumed, FILE)) if resumed else {}
        if resumed:
            session.load_state_dict(saved.get(_KEY, {}))
        self._position = self._loader and Position(trainer, resumed, saved.get("position"), patches)
        # It must come after Position, whose skip of samples thus takes precedence over its skip of batches.
        if session.needs.position:
            Resume(trainer, data, patches)
        patches.enter_context(wrapped(trainer, "_save_checkpoint", self._save))
        if self._loader and resumed:
            patches.enter_context(wrapped(trainer, "_prepare_for_training", self._prepare))

    def _save(self, save: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        trainer, contents = self._trainer, dict[str, Any]()
        self._session.emit(Event.BEFORE_SAVING)
        # A bookmark can hold rows of the data, which do not belong with a model that is saved for others.
        entry = self._session.state_dict(with_position=not trainer.args.save_only_model)
        is_zero = self._loader and trainer.is_deepspeed_enabled
        with shards.stamping_zero(trainer.model_wrapped) if is_zero else nullcontext():
            save(model, trial, *args, **kwargs)
        if entry:
            contents[_KEY] = entry
        contents |= {"position": self._position.saved()} if self._position else {}
        folder = Path(trainer._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
        self._host.checkpoint = str(folder)
        if contents and trainer.args.should_save and folder.is_dir():
            torch.save(contents, partial := folder / f"{FILE}.partial")
            os.replace(partial, folder / FILE)

    def _prepare(self, prepare: Any, *args: Any, **kwargs: Any) -> Any:
        with (
            wrapped(trainer_module, "deepspeed_load_checkpoint", self._load_zero),
            wrapped(trainer_module, "load_fsdp_optimizer", _load_fsdp_optimizer),
        ):
            return prepare(*args, **kwargs)

    def _load_zero(self, load: Any, engine: Any, path: str, load_module_strict: bool = True) -> None:
        """The Trainer is not strict for an adapter, whose checkpoint has no frozen weights."""
        is_zero, strict = Path(path, "latest").is_file(), load_module_strict
        state = (
            self._loader.load_sharded(Path(path), True, strict, strict) if self._loader and is_zero else None
        )
        if state is None:
            load(engine, path, load_module_strict)
        elif engine.lr_scheduler is not None and state.get("lr_scheduler"):  # one from DeepSpeed's config
            engine.lr_scheduler.load_state_dict(state["lr_scheduler"])


def saving_at_once_on_signal() -> AbstractContextManager[None]:
    """`enable_jit_checkpoint` waits on a timer, which would end at another hook on each rank."""
    at_once = SimpleNamespace(Timer=lambda _, request: SimpleNamespace(start=request))
    return replaced(trainer_jit_checkpoint, "threading", at_once)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True)) if path.exists() else {}
    except Exception as error:
        warn(f"{path} is damaged ({type(error).__name__}). Resuming without it.")
        return {}


def _load_fsdp_optimizer(
    load: Any, plugin: Any, accelerator: Any, optimizer: Any, model: Any, folder: str, **options: Any
) -> None:
    """accelerate reads FSDP1's shards into the state that the optimizer has, and a new one has none."""
    from torch.distributed.checkpoint import FileSystemReader  # type: ignore[attr-defined]
    from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    shards = Path(folder, "optimizer_0")
    if plugin.fsdp_version != 1 or "SHARDED" not in str(plugin.state_dict_type) or not shards.is_dir():
        return load(plugin, accelerator, optimizer, model, folder, **options)  # type: ignore[no-any-return]
    with FSDP.state_dict_type(
        model, plugin.state_dict_type, plugin.state_dict_config, plugin.optim_state_dict_config
    ):
        saved = load_sharded_optimizer_state_dict(model.state_dict(), "optimizer", FileSystemReader(shards))
        state = {"state": {}, **saved["optimizer"]}  # an empty state is not written
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state))
