"""What a loop's checkpoints keep of keepstep, and the form in which they keep it."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from keepstep import ConfigurationError
from keepstep._session import Event, PlainLoop, Session, entry_as_text, entry_from_text, warn

# It marks the item of a stored state's "bookmarks" that holds all else. No bookmark begins like this.
_REST = "entry:"


@dataclass
class Position:
    """How far a loop has come."""

    batches: int = 0
    # The count of batches in the latest state that was taken or loaded.
    saved_at: int | None = None
    has_trained: bool = False


class LoopState:
    """Saves and loads the state of one `with Guarded` block."""

    def __init__(self, session: Session, position: Position, resume: PlainLoop | None, ranks: int) -> None:
        self._session = session
        self._position = position
        self._resume = resume
        self._ranks = ranks

    def note_load(self) -> bool:
        """Follows a framework's load, and tells whether that is a resume.

        Once the block has trained, a load only fetches other weights, and perhaps on one rank alone.
        """
        if self._position.has_trained:
            self._session.emit(Event.WEIGHTS_LOADED)
        return not self._position.has_trained

    def save(self) -> dict[str, Any]:
        """Returns the state of all ranks. Collective."""
        self.settle()
        self._position.saved_at = self._position.batches
        if self._resume:
            self._resume.before_save()
        return {"batches": self._position.batches, **_stored(self._session.state_dict())}

    def settle(self) -> None:
        """Has the guards judge the weights that are about to be saved. Collective."""
        self._session.emit(Event.BEFORE_SAVING)

    def save_own(self) -> dict[str, Any]:
        """Returns this rank's part of the state, for a save that not all ranks may make."""
        self._position.saved_at = self._position.batches
        bookmark = None
        if self._resume:
            bookmark = self._resume.own_bookmark()
        entry = entry_as_text(self._session.state_dict(with_position=False))
        return {"batches": self._position.batches, "ranks": self._ranks, "entry": entry, "bookmark": bookmark}

    def load(self, state: object, is_asked_for: bool) -> None:
        """Takes what `save` has returned, from the script itself or from its framework's load. Collective."""
        if not is_state(state):
            raise ConfigurationError(f"load_state_dict takes what state_dict() returned, not {state!r:.80}.")
        assert isinstance(state, dict)
        self._load(state["batches"], _entry_in(state), is_asked_for)

    def load_own(self, own: dict[str, Any] | None) -> None:
        """Takes what `save_own` has returned on this rank, or None if that is not there. Collective."""
        parts: list[Any] = [own] * self._ranks
        if self._ranks > 1:
            dist.all_gather_object(parts, own)
        first = parts[0]
        if first is None:
            self.load_nothing()
            return
        entry = _entry_from(first["entry"])
        bookmarks = [part["bookmark"] for part in parts if part and part["batches"] == first["batches"]]
        if first["ranks"] != self._ranks:
            # None of them can be used, and their number tells the user why.
            entry["bookmarks"] = [""] * first["ranks"]
        elif len(bookmarks) == self._ranks and None not in bookmarks:
            entry["bookmarks"] = bookmarks
        self._load(first["batches"], entry, is_asked_for=False)

    def load_nothing(self) -> None:
        """Resumes from a checkpoint that has no state of keepstep's, so that `batches` can say so."""
        # The script may have loaded a state that it keeps elsewhere.
        if self._position.saved_at is None:
            self._session.load_state_dict({})

    def _load(self, batches: int, entry: dict[str, object], is_asked_for: bool) -> None:
        self._position.batches = batches
        self._position.saved_at = batches
        self._session.load_state_dict(entry)
        if self._resume:
            self._resume.after_load(is_asked_for)


def is_state(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("batches"), int)


def _stored(entry: dict[str, Any]) -> dict[str, list[str]]:
    """Puts all of the session's state under the one key that the states of all releases have.

    torch.distributed.checkpoint would skip any other key on loading, or fail on files that lack it.
    """
    items = list(entry.pop("bookmarks", ()))
    if entry.keys() - {"version"}:
        items.append(_REST + entry_as_text(entry))
    if not items:
        return {}
    return {"bookmarks": items}


def _entry_in(state: dict[str, Any]) -> dict[str, object]:
    """Undoes `_stored`."""
    entry: dict[str, object] = {"version": 1}
    items = state.get("bookmarks")
    if isinstance(items, list) and items and str(items[-1]).startswith(_REST):
        entry = _entry_from(items[-1].removeprefix(_REST))
        items = items[:-1]
    if items:
        entry["bookmarks"] = items
    return entry


def _entry_from(text: str) -> dict[str, object]:
    entry = entry_from_text(text)
    if not isinstance(entry, dict):
        warn("The state's remedies and tables are damaged. Resuming without them.")
        entry = {}
    return {"version": 1} | entry
