"""AutoMicrobatch under Composer, which keeps the size in its own state: a resume reads it back."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from composer import Event, State
from composer.utils import dist

from keepstep._engines.inspection import fsdp2_groups
from keepstep._guards.auto_microbatch import AutoMicrobatch
from keepstep._patching import overridden
from keepstep._report import say
from keepstep._settings import Origin
from keepstep._suite import Run
from keepstep_composer import _upstream


class ComposerMicrobatch(AutoMicrobatch):
    """Composer writes the size to each checkpoint's metadata, and never reads it back."""

    def __init__(self, state: State, run: Run, origin: Origin, **options: Any) -> None:
        super().__init__(run, origin, **options)
        self._state = state
        self._saved: dict[str, Any] = {}
        load = state.load_state_dict

        def load_state_dict(loaded: dict[str, Any], *args: Any, **kwargs: Any) -> None:
            self._saved = dict(loaded.get("metadata") or {})
            load(loaded, *args, **kwargs)

        def on_resumption_file(path: Path, _: object) -> None:
            with suppress(OSError, ValueError):
                self._saved = json.loads(path.with_name("composer_metadata.json").read_text())

        self.cleanup.enter_context(overridden(state, "load_state_dict", load_state_dict))
        self.cleanup.enter_context(_upstream.on_resumption_file(on_resumption_file))

    def on_event(self, event: Event) -> None:
        # FIT_START too, because 'auto' or the dataloader may be given to fit().
        if event in (Event.AFTER_LOAD, Event.FIT_START):
            self._resume_size()
        if event is Event.FIT_START:
            self._saved = {}

    def _resume_size(self) -> None:
        state, size = self._state, self._saved.get("device_train_microbatch_size")
        # A fixed size is the user's choice, except under FSDP2, where Composer refuses 'auto'.
        is_free = state.auto_microbatching or any(map(fsdp2_groups, state.model.modules()))
        if not (is_free and isinstance(size, int) and state.device_train_microbatch_size):
            return
        never_split = size == self._saved.get("train_dataloader_batch_size")
        if never_split or self._saved.get("world_size", dist.get_world_size()) != dist.get_world_size():
            return
        if 0 < size < state.device_train_microbatch_size:
            self.sizes["train"].limit = int(state.device_train_microbatch_size)
            state.device_train_microbatch_size = size
            say(f"AutoMicrobatch: resuming at the checkpoint's microbatch size, {size}.")
