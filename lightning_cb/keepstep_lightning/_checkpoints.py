"""Writes and reads the `keepstep` entry of a Lightning checkpoint."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from keepstep._session import Event, Session, remembered_state

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_KEY = "keepstep"


def save(trainer: "Trainer", session: Session, checkpoint: dict[str, Any], keeps_position: bool) -> None:
    """Adds the entry during a job. It is collective if that `keeps_position` in the data."""
    session.emit(Event.BEFORE_SAVING)
    is_resumable = "optimizer_states" in checkpoint
    # It takes all ranks to save the position, and after an exception the peers may not be saving.
    with_position = keeps_position and is_resumable and not trainer.interrupted
    entry = session.state_dict(with_position=with_position, loader_states=_loader_states(checkpoint))
    _add(checkpoint, entry)


def save_between_jobs(trainer: "Trainer", checkpoint: dict[str, Any]) -> None:
    """Adds what the model's last job has left, for a user who saves after `fit` has returned."""
    _add(checkpoint, remembered_state(trainer.lightning_module))


def load(session: Session, checkpoint: Mapping[str, Any]) -> None:
    session.load_state_dict(checkpoint.get(_KEY, {}), loader_states=_loader_states(checkpoint))


def _add(checkpoint: dict[str, Any], entry: Mapping[str, object]) -> None:
    if entry:
        checkpoint[_KEY] = {**checkpoint.get(_KEY, {}), **entry}


def _loader_states(checkpoint: Mapping[str, Any]) -> list[object] | None:
    """Lightning keeps the states of stateful loaders here. Only those of rank 0 reach the file."""
    fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
    states: list[object] | None = fit_loop.get("state_dict", {}).get("combined_loader")
    return states
