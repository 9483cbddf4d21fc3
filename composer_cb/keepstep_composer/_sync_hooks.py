"""SyncHooks: Composer's own out-of-memory votes under FSDP1, on for every batch."""

from contextlib import ExitStack
from typing import Any

from composer import Event
from torch import nn

from keepstep._session import FSDP1, Guard
from keepstep_composer import _upstream


class SyncHooks(Guard):
    host: Any

    def set_up(self) -> None:
        self._state, self.is_superseded = self.host.state, False
        self._engine: FSDP1 | None = None
        self._is_retry = False
        self._batch_hooks = self.cleanup.enter_context(ExitStack())

    def model_ready(self) -> None:
        if self._applies():
            _upstream.probe_sync_hooks()
            if any(map(FSDP1.is_unit, self._state.model.modules())):
                FSDP1(self._state.model).check_reset(training=False)

    def on_event(self, event: Event) -> None:
        if event is Event.BATCH_START:
            self._batch_hooks.close()
            self._is_retry = False
            self._engine = FSDP1(self._state.model) if self._applies() else None
            if self._engine and self._engine.roots:
                self._install(self._engine)
        elif event is Event.BEFORE_TRAIN_BATCH:
            if self._engine and self._engine.roots and self._is_retry:
                # Composer's clean-up leaves buffers that pass for gathered weights.
                self._engine.reset(training=True)
            self._is_retry = True
        elif event is Event.BATCH_END:
            self._batch_hooks.close()

    def _applies(self) -> bool:
        state = self._state
        return bool(state.auto_microbatching and hasattr(state, "fsdp_modules") and not self.is_superseded)

    def _install(self, engine: FSDP1) -> None:
        state = self._state
        inside = {module for root in engine.roots for module in root.modules()}
        live: dict[str, nn.Module] = {n: m for n, m in state.model.named_modules() if m in inside}
        if set(state.fsdp_modules.values()) != inside:
            state.fsdp_modules = live
            state.automicrobatch_fsdp_hook_handles = []
        if not state.automicrobatch_fsdp_hook_handles:
            self._batch_hooks.enter_context(_upstream.sync_hooks(state))
        # Composer has no vote between a unit's last backward operation and its reduce-scatter.
        self._batch_hooks.enter_context(engine.before_each_reduction(_upstream.vote(state)))
