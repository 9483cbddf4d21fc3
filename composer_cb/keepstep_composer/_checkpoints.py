"""Keeps the session's state in a checkpoint's metadata, which Composer writes and never reads back.

A callback's own `state_dict` will not do: a sharded checkpoint that was written without it could not be
resumed. The state is stored as one string, because a sharded load must know all keys beforehand.
"""

import importlib
import json
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from composer import Callback, State
from composer.utils import dist
from torch.distributed.fsdp import FSDPModule

from keepstep import UnsupportedError
from keepstep._patching import replaced, wrapped
from keepstep._session import MicrobatchSizeResumed, Session, entry_as_text, entry_from_text, warn
from keepstep_composer import _upstream

_KEY = "keepstep"
# Checkpoints of earlier releases have only the entry's `microbatch` part, as JSON under this key.
_MICROBATCH_KEY = "keepstep_microbatch"

# A listener is given the path of a resumption file, and what was unpickled from it.
_Listener = Callable[[Path, object], None]
# Only the newest patch of Composer's loader is in force, so that one calls the listeners of all jobs.
_listeners: list[_Listener] = []


class Checkpoints:
    """Carries the session's state to and from one Trainer's checkpoints, until `patches` is closed."""

    def __init__(self, state: State, session: Session, patches: ExitStack) -> None:
        self._state = state
        self._session = session
        # This is the metadata of the checkpoint that was loaded, until training starts.
        self._loaded: dict[str, object] = {}
        try:
            _upstream.require_checkpoints()
        except UnsupportedError as error:
            warn(f"Checkpoints will hold nothing of keepstep's: {error}")
            return
        patches.enter_context(wrapped(state, "load_state_dict", self._load_state_dict))
        patches.enter_context(wrapped(state, "_get_state_metadata", self._get_metadata))
        patches.enter_context(_on_resumption_file(self._read_metadata_beside))
        patches.enter_context(_upstream.optional_in_sharded_metadata(_KEY, _MICROBATCH_KEY))

    def _get_metadata(self, get: Callable[[], dict[str, object]]) -> dict[str, object]:
        """One rank may ask for it alone, so the places in the data go beside the ranks' random states."""
        metadata = get()
        entry = self._session.state_dict(with_position=False)
        if entry:
            metadata[_KEY] = entry_as_text(entry)
        return metadata

    def _load_state_dict(
        self, load: Callable[..., None], saved: dict[str, Any], *args: object, **kwargs: object
    ) -> None:
        self._loaded = {}
        if saved.get("metadata"):
            self._loaded = dict(saved["metadata"])
        self._session.load_state_dict(_entry_in(self._loaded), with_position=False)
        load(saved, *args, **kwargs)

    def _read_metadata_beside(self, resumption_file: Path, _: object) -> None:
        """`composer.checkpoint` saves the metadata in a file of its own, which it never loads."""
        with suppress(OSError, ValueError):
            self._loaded = json.loads(resumption_file.with_name("composer_metadata.json").read_text())

    def resume_microbatch_size(self) -> None:
        """Goes on at the size that the saved run had come down to, which saves the search for it."""
        configured = self._state.device_train_microbatch_size
        if not (self._session.needs.remedies and configured and self._may_change_size()):
            return
        saved = self._loaded.get("device_train_microbatch_size")
        if not (isinstance(saved, int) and 0 < saved < configured):
            return
        # A size that is the whole batch was never searched for, and one for other ranks does not hold here.
        if saved == self._loaded.get("train_dataloader_batch_size"):
            return
        if self._loaded.get("world_size") not in (None, dist.get_world_size()):
            return
        self._session.emit(MicrobatchSizeResumed(int(configured), saved))
        self._state.device_train_microbatch_size = saved

    def forget_loaded(self) -> None:
        self._loaded = {}

    def _may_change_size(self) -> bool:
        """A fixed size is the user's choice, except under FSDP2, where Composer refuses 'auto'."""
        if self._state.auto_microbatching:
            return True
        return any(isinstance(module, FSDPModule) for module in self._state.model.modules())


def _entry_in(metadata: dict[str, Any]) -> object:
    """Returns None for a damaged entry, which the session then warns of."""
    if _KEY in metadata:
        return entry_from_text(metadata[_KEY])
    if _MICROBATCH_KEY not in metadata:
        return {}
    try:
        return {"version": 1, "microbatch": json.loads(metadata[_MICROBATCH_KEY])}
    except (TypeError, ValueError):
        return None


def optional_in_resumption_files(callbacks: Sequence[Callback]) -> AbstractContextManager[None]:
    """Lets a run without these callbacks be resumed with them.

    `composer.checkpoint.load` raises KeyError for a callback that its resumption file does not list.
    """

    def add_missing(_: Path, loaded: object) -> None:
        if isinstance(loaded, dict) and "callbacks" in loaded:
            states: dict[str, object] = {type(callback).__qualname__: {} for callback in callbacks}
            states.update(loaded["callbacks"])
            loaded["callbacks"] = list(states.items())

    return _on_resumption_file(add_missing)


@contextmanager
def _on_resumption_file(listener: _Listener) -> Iterator[None]:
    """Shows `listener` each file that `composer.checkpoint.load` unpickles. That loader fires no event."""
    with ExitStack() as patches:
        with suppress(ImportError):
            loader = importlib.import_module("composer.checkpoint.load")
            patches.enter_context(replaced(loader, "pickle", SimpleNamespace(load=_unpickle_and_tell)))
        _listeners.append(listener)
        patches.callback(_listeners.remove, listener)
        yield


def _unpickle_and_tell(file: IO[bytes]) -> object:
    loaded = pickle.load(file)
    for listener in _listeners:
        listener(Path(file.name), loaded)
    return loaded
