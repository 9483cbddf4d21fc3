"""How an adapter has keepstep load and stamp sharded checkpoints, in place of its trainer's own code."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from keepstep._config import winning_requests
from keepstep._guards import ElasticResume
from keepstep._guards.elastic_resume.files import can_map
from keepstep._guards.elastic_resume.torn import check_fsdp, stamped, stamping_zero

__all__ = ["ShardLoader", "can_map", "check_fsdp", "stamped", "stamping_zero", "stamps_shards"]


class ShardLoader(Protocol):
    """Loads DeepSpeed's checkpoints at any world size. The methods that load are collective."""

    def load_sharded(
        self, path: Path, fitting: bool, strict: bool, needs_frozen: bool = True
    ) -> dict[str, Any] | None:
        """Restores the engine, and returns the trainer's state. It returns None if DeepSpeed can do that."""

    def load_whole(
        self,
        path: str | Path,
        load: Callable[[], dict[str, Any]] | None,
        local_rank: int,
        strict: bool,
        weights_only: bool | None,
    ) -> Any:
        """Opens a single-file checkpoint for ZeRO-3, with `load` if it cannot be mapped."""

    def restore_whole(self, weights: Mapping[str, Any], local_rank: int, strict: bool) -> None:
        """Copies each rank's own share of the weights that `load_whole` has opened."""

    def compare_batch_sizes(self, per_rank: int | None) -> None:
        """Tells the user, when training starts, if the global batch differs from the checkpoint's."""

    def tell_transformers(self, config: Mapping[str, Any]) -> None:
        """Has `from_pretrained` build its models sharded, as ZeRO-3 with this config needs them."""


def stamps_shards(callbacks: Iterable[object]) -> bool:
    """Tells whether a save must stamp its shards, by which a load knows that all come from one save."""
    return ElasticResume.__name__ in winning_requests(callbacks)
