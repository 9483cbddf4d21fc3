"""Keeps the session's state in a checkpoint's metadata, which Composer writes and never reads back.

A callback's own `state_dict` will not do: a sharded checkpoint that was written without it could not be
resumed. The state is stored as one string, because a sharded load must know all keys beforehand.
"""

import base64
import io
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from composer import State
from composer.utils import dist
from torch.distributed.fsdp import FSDPModule

from keepstep._patching import wrapped
from keepstep._session import MicrobatchSizeResumed, Session
from keepstep_composer import _upstream

_KEY = "keepstep"
# Checkpoints of earlier releases have only the entry's `microbatch` part, as JSON under this key.
_MICROBATCH_KEY = "keepstep_microbatch"


class Checkpoints:
    def __init__(self, state: State, session: Session, patches: ExitStack) -> None:
        self._state = state
        self._session = session
        # That of the checkpoint which was loaded, until training starts.
        self._metadata: dict[str, object] = {}
        patches.enter_context(wrapped(state, "load_state_dict", self._load_state_dict))
        patches.enter_context(wrapped(state, "_get_state_metadata", self._get_metadata))
        patches.enter_context(_upstream.on_resumption_file(self._on_resumption_file))
        patches.enter_context(_upstream.optional_in_sharded_metadata(_KEY))
        patches.enter_context(_upstream.optional_in_sharded_metadata(_MICROBATCH_KEY))

    def _get_metadata(self, get: Callable[[], dict[str, object]]) -> dict[str, object]:
        """One rank may ask for it alone, so the places in the data go beside the ranks' random states."""
        metadata = get()
        if entry := self._session.state_dict(with_position=False):
            metadata[_KEY] = _encode(entry)
        return metadata

    def _load_state_dict(
        self, load: Callable[..., None], loaded: dict[str, Any], *args: object, **kwargs: object
    ) -> None:
        self._metadata = dict(loaded.get("metadata") or {})
        self._session.load_state_dict(_entry_in(self._metadata))
        load(loaded, *args, **kwargs)

    def _on_resumption_file(self, path: Path, _: object) -> None:
        with suppress(OSError, ValueError):
            self._metadata = json.loads(path.with_name("composer_metadata.json").read_text())

    def resume_microbatch_size(self, is_last_chance: bool) -> None:
        """Goes on at the size that the saved run had come down to, which saves the search for it."""
        metadata = self._metadata
        if is_last_chance:
            self._metadata = {}
        configured = self._state.device_train_microbatch_size
        saved = metadata.get("device_train_microbatch_size")
        if not (self._session.needs.remedies and configured and self._may_change_size()):
            return
        if not (isinstance(saved, int) and 0 < saved < configured):
            return
        # A size that is the whole batch was never searched for, and one for other ranks does not hold here.
        if saved == metadata.get("train_dataloader_batch_size"):
            return
        if metadata.get("world_size") not in (None, dist.get_world_size()):
            return
        self._session.emit(MicrobatchSizeResumed(int(configured), saved))
        self._state.device_train_microbatch_size = saved

    def _may_change_size(self) -> bool:
        """A fixed size is the user's choice, except under FSDP2, where Composer refuses 'auto'."""
        if self._state.auto_microbatching:
            return True
        return any(isinstance(module, FSDPModule) for module in self._state.model.modules())


def _encode(entry: dict[str, object]) -> str:
    file = io.BytesIO()
    torch.save(entry, file)
    return base64.b64encode(file.getvalue()).decode()


def _entry_in(metadata: dict[str, Any]) -> object:
    """Returns None for a damaged entry, which the session then warns of."""
    try:
        if _KEY in metadata:
            file = io.BytesIO(base64.b64decode(metadata[_KEY]))
            return torch.load(file, map_location="cpu", weights_only=True)
        if _MICROBATCH_KEY in metadata:
            return {"version": 1, "microbatch": json.loads(metadata[_MICROBATCH_KEY])}
    except Exception:
        return None
    return {}
