"""Loads the sharded checkpoints that the Trainer's own functions would refuse, or load only in part."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.optim import Optimizer
from transformers import Trainer
from transformers import trainer as trainer_module

from keepstep._patching import wrapped
from keepstep._session import shards

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


def loading_shards(trainer: Trainer, loader: shards.ShardLoader) -> AbstractContextManager[None]:
    """The functions that load are globals, so they are replaced only while this trainer is calling them."""

    def prepare_for_training(prepare: Callable[..., object], *args: object, **kwargs: object) -> object:
        with (
            wrapped(trainer_module, "deepspeed_load_checkpoint", partial(_load_zero, loader)),
            wrapped(trainer_module, "load_fsdp_optimizer", _load_fsdp_optimizer),
        ):
            return prepare(*args, **kwargs)

    return wrapped(trainer, "_prepare_for_training", prepare_for_training)


def _load_zero(
    loader: shards.ShardLoader,
    load: Callable[..., None],
    engine: "DeepSpeedEngine",
    path: str,
    load_module_strict: bool = True,
) -> None:
    """DeepSpeed loads its shards only on as many ranks as have saved them."""
    state = None
    if Path(path, "latest").is_file():
        # The Trainer is not strict for a PEFT model, whose checkpoint has no frozen weights.
        state = loader.load_sharded(
            Path(path), fitting=True, strict=load_module_strict, needs_frozen=load_module_strict
        )
    if state is None:
        load(engine, path, load_module_strict)
    elif engine.lr_scheduler is not None and state.get("lr_scheduler"):
        # The Trainer restores a scheduler of its own, but not one from DeepSpeed's config.
        engine.lr_scheduler.load_state_dict(state["lr_scheduler"])


def _load_fsdp_optimizer(
    load: Callable[..., None],
    plugin: FullyShardedDataParallelPlugin,
    accelerator: Accelerator,
    optimizer: Optimizer,
    model: nn.Module,
    folder: str,
    **options: object,
) -> None:
    """accelerate reads FSDP1's shards into the state that the optimizer has, and a new one has none."""
    from torch.distributed.checkpoint import FileSystemReader  # type: ignore[attr-defined]
    from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    path = Path(folder, "optimizer_0")
    if plugin.fsdp_version != 1 or "SHARDED" not in str(plugin.state_dict_type) or not path.is_dir():
        load(plugin, accelerator, optimizer, model, folder, **options)
        return
    with FSDP.state_dict_type(
        model, plugin.state_dict_type, plugin.state_dict_config, plugin.optim_state_dict_config
    ):
        saved = load_sharded_optimizer_state_dict(model.state_dict(), "optimizer", FileSystemReader(path))
        # An empty state, such as plain SGD's, is not written.
        state = {"state": {}, **saved["optimizer"]}
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state))
