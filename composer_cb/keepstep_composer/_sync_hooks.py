"""SyncHooks keeps Composer's own out-of-memory votes under FSDP1 on for every batch.

Composer removes its hooks after three batches that fit. If one rank runs out of memory after that, it waits
in a vote while its peers wait in an all-gather, and the job hangs.

This is a guard, and no part of the adapter. It lies here because the core imports no trainer.
"""

from contextlib import ExitStack

from keepstep._engines import FSDP1
from keepstep._guards import Guard
from keepstep._step import Runner
from keepstep_composer import _upstream, _votes
from keepstep_composer._host import ComposerHost


class SyncHooks(Guard):
    """It acts only where Composer retries batches itself. keepstep's own retries need none of these votes."""

    host: ComposerHost

    def set_up(self) -> None:
        self._state = self.host.state
        self._runner: Runner | None = None
        # It is None unless the current batch runs under FSDP1, with Composer's votes.
        self._engine: FSDP1 | None = None
        self._is_retry = False
        self._batch_hooks = self.cleanup.enter_context(ExitStack())

    def model_ready(self) -> None:
        if not self._composer_retries():
            return
        _upstream.require_votes()
        model = self._state.model
        if any(FSDP1.is_unit(module) for module in model.modules()):
            FSDP1(model).check_reset(training=False)

    def loop_started(self, runner: Runner) -> None:
        self._runner = runner
        runner.cleanup.callback(self._forget_loop)

    def _forget_loop(self) -> None:
        self._runner = None

    def batch_started(self) -> None:
        # A batch that has raised has left its hooks behind.
        self._batch_hooks.close()
        self._is_retry = False
        self._engine = None
        if not self._composer_retries():
            return
        engine = FSDP1(self._state.model)
        if engine.roots:
            self._engine = engine
            self._install(engine)

    def trainers_attempt_started(self) -> None:
        if self._engine is not None and self._is_retry:
            # Composer's clean-up after a failed attempt leaves buffers that pass for gathered weights.
            self._engine.reset(training=True)
        self._is_retry = True

    def batch_ended(self) -> None:
        self._batch_hooks.close()

    def _composer_retries(self) -> bool:
        if self._runner is not None and self._runner.coordinator.runs_all_steps:
            return False
        return bool(self._state.auto_microbatching) and hasattr(self._state, "fsdp_modules")

    def _install(self, engine: FSDP1) -> None:
        state = self._state
        sharded = {module for root in engine.roots for module in root.modules()}
        # Composer's list is out of date if the model was sharded by other code than the Trainer's own.
        if set(state.fsdp_modules.values()) != sharded:
            named = state.model.named_modules()
            state.fsdp_modules = {name: module for name, module in named if module in sharded}
            state.automicrobatch_fsdp_hook_handles = []
        if not _votes.has_hooks(state):
            self._batch_hooks.enter_context(_votes.hooks_installed(state))
        # Composer has no vote between a unit's last backward operation and its reduce-scatter.
        self._batch_hooks.enter_context(engine.before_each_reduction(_votes.new_vote(state)))
