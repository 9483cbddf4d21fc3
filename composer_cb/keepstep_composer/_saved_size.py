"""Composer writes its microbatch size to each checkpoint's metadata, and never reads it back.

What else AutoMicrobatch has learnt goes beside it, as one string, which Composer does not read either.
"""

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from composer import State

from keepstep._patching import wrapped
from keepstep._session import FSDP2, AutoMicrobatch, Session
from keepstep_composer import _upstream

_KEY = "keepstep_microbatch"


class SavedSize:
    def __init__(self, state: State, guard: AutoMicrobatch, patches: ExitStack) -> None:
        self._state, self._guard, self._metadata = state, guard, dict[str, Any]()
        patches.enter_context(wrapped(state, "load_state_dict", self._load_state_dict))
        patches.enter_context(wrapped(state, "_get_state_metadata", self._get_metadata))
        patches.enter_context(_upstream.on_resumption_file(self._on_resumption_file))
        patches.enter_context(_upstream.optional_in_sharded_metadata(_KEY))

    def _get_metadata(self, get: Any) -> Any:
        return get() | ({_KEY: json.dumps(self._guard.save({}))} if self._guard.has_learnt() else {})

    def _load_state_dict(self, load: Any, loaded: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self._metadata = dict(loaded.get("metadata") or {})
        with suppress(ValueError, TypeError):  # a damaged entry costs only a search
            learnt = json.loads(self._metadata.get(_KEY, "{}"))
            self._guard.load(learnt if self._guard.is_whole(learnt, {}) else None, {})
        load(loaded, *args, **kwargs)

    def _on_resumption_file(self, path: Path, _: object) -> None:
        with suppress(OSError, ValueError):
            self._metadata = json.loads(path.with_name("composer_metadata.json").read_text())

    def resume(self, session: Session, forgets: bool) -> None:
        state, guard = self._state, session.find(AutoMicrobatch)
        keys = ("device_train_microbatch_size", "train_dataloader_batch_size", "world_size")
        saved, self._metadata = list(map(self._metadata.get, keys)), {} if forgets else self._metadata
        # A fixed size is the user's choice, except under FSDP2, where Composer refuses 'auto'.
        is_free = state.auto_microbatching or any(map(FSDP2.is_unit, state.model.modules()))
        if guard and is_free and (now := state.device_train_microbatch_size):
            state.device_train_microbatch_size = guard.resumed_size(now, *saved)
