"""SyncHooks: Composer's own out-of-memory votes under FSDP1, on for every batch.

It is a guard, and no part of the adapter. It lies here because the core imports no trainer.
"""

from contextlib import ExitStack
from typing import Any

from torch import nn

from keepstep._engines import FSDP1
from keepstep._guards import Guard
from keepstep._step import Runner
from keepstep_composer import _upstream


class SyncHooks(Guard):
    host: Any

    def set_up(self) -> None:
        self._state = self.host.state
        self._runner: Runner | None = None
        self._engine: FSDP1 | None = None
        self._is_retry = False
        self._batch_hooks = self.cleanup.enter_context(ExitStack())

    def model_ready(self) -> None:
        if self._applies():
            _upstream.probe_sync_hooks()
            if any(map(FSDP1.is_unit, self._state.model.modules())):
                FSDP1(self._state.model).check_reset(training=False)

    def loop_started(self, runner: Runner) -> None:
        self._runner = runner
        runner.cleanup.callback(self._forget_loop)

    def _forget_loop(self) -> None:
        self._runner = None

    def batch_started(self) -> None:
        self._batch_hooks.close()
        self._is_retry = False
        self._engine = None
        if self._applies():
            self._engine = FSDP1(self._state.model)
        if self._engine and self._engine.roots:
            self._install(self._engine)

    def trainers_attempt_started(self) -> None:
        if self._engine and self._engine.roots and self._is_retry:
            # Composer's clean-up leaves buffers that pass for gathered weights.
            self._engine.reset(training=True)
        self._is_retry = True

    def batch_ended(self) -> None:
        self._batch_hooks.close()

    def _applies(self) -> bool:
        """Where keepstep runs the steps itself, its own recovery takes the place of Composer's votes."""
        if self._runner and self._runner.coordinator.runs_all_steps:
            return False
        return bool(self._state.auto_microbatching and hasattr(self._state, "fsdp_modules"))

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
