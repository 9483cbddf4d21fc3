"""What the adapter relies on in Composer beyond its public interface.

The checks list every private name that this package uses. They run at start-up, so that a Composer which
lacks one is turned away then, and not in the middle of a failure.
"""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from composer import State, Trainer
from composer.utils import checkpoint
from torch import nn
from torch.distributed.checkpoint.storage import StorageReader

from keepstep._patching import require, require_used, wrapped

trainer_module = importlib.import_module("composer.trainer.trainer")


def require_names() -> None:
    """Runs all checks, for `python -m keepstep check`."""
    require_loops(Trainer)
    require_checkpoints()
    require_votes()


def require_loops(trainer: object) -> None:
    """Takes a Trainer, or its class."""
    require(trainer, "_train_loop _train_batch _train_microbatches _train_microbatch _eval_loop")
    require(trainer, "_eval_train_metrics _ensure_metrics_device_and_dtype")
    require(trainer, "_iter_dataloader _accumulate_time_across_ranks")
    require_used(Trainer, "_train_data_spec _original_model _ddp_sync_strategy _rng_state")
    require_used(State, "_dataloader _dataloader_len")
    require(nn.Module, "_call_impl _compiled_call_impl")
    # A loop's remedies and its place in the data must outlast a checkpoint.
    require_checkpoints()


def require_checkpoints() -> None:
    require(State, "_get_state_metadata")
    require(checkpoint, "dist_cp_load")


def require_votes() -> None:
    require(trainer_module, "_readd_fsdp_sync_hooks generate_oom_hook patch_unshard_for_automicrobatching")
    require(nn.Module(), "_forward_pre_hooks _backward_pre_hooks _backward_hooks")


# A sharded load fills in the running Trainer's own state dict. So it reads no key that this lacks, and fails
# on a key that the checkpoint lacks. These patches make it ask for a string of ours just if that was saved.


def optional_in_sharded_random_state(key: str) -> AbstractContextManager[None]:
    """Has a sharded load read `key` beside each rank's random state."""

    def load(
        original: Callable[..., None],
        state_dict: dict[str, Any],
        storage_reader: StorageReader,
        **kwargs: object,
    ) -> None:
        saved = storage_reader.read_metadata().state_dict_metadata
        random_states = state_dict.get("rng")
        if random_states:
            for rank, random_state in enumerate(random_states):
                if f"rng.{rank}.{key}" in saved:
                    random_state[key] = ""
        original(state_dict=state_dict, storage_reader=storage_reader, **kwargs)

    return wrapped(checkpoint, "dist_cp_load", load)


def optional_in_sharded_metadata(*keys: str) -> AbstractContextManager[None]:
    """Has a sharded load read these `keys` of the state's metadata."""

    def load(
        original: Callable[..., None],
        state_dict: dict[str, Any],
        storage_reader: StorageReader,
        **kwargs: object,
    ) -> None:
        metadata = state_dict.get("state", {}).get("metadata")
        if metadata is not None:
            saved = storage_reader.read_metadata().state_dict_metadata
            for key in keys:
                metadata.pop(key, None)
                if f"state.metadata.{key}" in saved:
                    metadata[key] = ""
        original(state_dict=state_dict, storage_reader=storage_reader, **kwargs)

    return wrapped(checkpoint, "dist_cp_load", load)
