"""Loads the sharded checkpoints that the Trainer's own functions would refuse, or load only in part."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.optim import Optimizer
from transformers import Trainer
from transformers import trainer as trainer_module

from keepstep._patching import wrapped
from keepstep._session import shards
from keepstep_transformers._upstream import loads_optimizer_shards

if TYPE_CHECKING:
    from deepspeed import DeepSpeedEngine


@contextmanager
def loading_shards(trainer: Trainer, loader: shards.ShardLoader) -> Iterator[None]:
    """The functions that load are globals, so they are replaced only until this trainer begins to train."""
    with ExitStack() as patches:

        def begin_training(notify: Callable[..., object], *args: object, **kwargs: object) -> object:
            patches.close()
            return notify(*args, **kwargs)

        patches.enter_context(
            wrapped(trainer_module, "deepspeed_load_checkpoint", partial(_load_zero, loader))
        )
        patches.enter_context(wrapped(trainer_module, "load_fsdp_optimizer", _load_fsdp_optimizer))
        patches.enter_context(wrapped(trainer.callback_handler, "on_train_begin", begin_training))
        yield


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
    """accelerate reads shards into the state that the optimizer has, and a new one has none."""
    path = Path(folder, "optimizer_0")
    is_sharded = "SHARDED" in str(plugin.state_dict_type) and path.is_dir()
    if is_sharded and plugin.fsdp_version == 1:
        _load_fsdp1_optimizer(plugin, optimizer, model, path)
    elif is_sharded and not loads_optimizer_shards():
        _load_fsdp2_optimizer(getattr(optimizer, "optimizer", optimizer), model, path)
    else:
        load(plugin, accelerator, optimizer, model, folder, **options)


def _load_fsdp1_optimizer(
    plugin: FullyShardedDataParallelPlugin, optimizer: Optimizer, model: nn.Module, path: Path
) -> None:
    from torch.distributed.checkpoint import FileSystemReader  # type: ignore[attr-defined]
    from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    with FSDP.state_dict_type(
        model, plugin.state_dict_type, plugin.state_dict_config, plugin.optim_state_dict_config
    ):
        saved = load_sharded_optimizer_state_dict(model.state_dict(), "optimizer", FileSystemReader(path))
        # An empty state, such as plain SGD's, is not written.
        state = {"state": {}, **saved["optimizer"]}
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, state))


def _load_fsdp2_optimizer(optimizer: Optimizer, model: nn.Module, path: Path) -> None:
    from torch.distributed.checkpoint import FileSystemReader, load  # type: ignore[attr-defined]
    from torch.distributed.checkpoint.state_dict import (
        StateDictOptions,
        get_optimizer_state_dict,
        set_optimizer_state_dict,
    )

    # This makes a state for every parameter, though one that has never had a gradient was saved with none.
    state: dict[str, Any] = get_optimizer_state_dict(model, optimizer)
    saved = {key.rpartition(".")[0] for key in FileSystemReader(path).read_metadata().state_dict_metadata}
    state["state"] = {
        name: each for name, each in state["state"].items() if f"optimizer.state.{name}" in saved
    }
    load({"optimizer": state}, checkpoint_id=path)
    set_optimizer_state_dict(model, optimizer, state, options=StateDictOptions(strict=False))
