"""SyncHooks: Composer's own out-of-memory votes under FSDP1, on for every batch."""

from contextlib import ExitStack

from composer import Event, State
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from keepstep._settings import Origin
from keepstep._suite import Guard, Run
from keepstep.engines import fsdp1
from keepstep_composer import _upstream


class SyncHooks(Guard):
    def __init__(self, state: State, run: Run, origin: Origin) -> None:
        super().__init__(run, origin)
        self._state = state
        self._roots: list[FullyShardedDataParallel] = []
        self._is_retry = False
        self._batch_hooks = self.cleanup.enter_context(ExitStack())

    def model_ready(self) -> None:
        if self._applies():
            _upstream.probe_sync_hooks()

    def on_event(self, event: Event) -> None:
        if event is Event.BATCH_START:
            self._batch_hooks.close()
            self._is_retry = False
            self._roots = fsdp1.roots(self._state.model) if self._applies() else []
            if self._roots:
                self._install()
        elif event is Event.BEFORE_TRAIN_BATCH:
            for root in self._roots if self._is_retry else ():
                fsdp1.reset(root)  # Composer's clean-up leaves buffers that pass for gathered weights
            self._is_retry = True
        elif event is Event.BATCH_END:
            self._batch_hooks.close()

    def _applies(self) -> bool:
        return bool(self._state.auto_microbatching and hasattr(self._state, "fsdp_modules"))

    def _install(self) -> None:
        state = self._state
        inside = {module for root in self._roots for module in root.modules()}
        live: dict[str, nn.Module] = {n: m for n, m in state.model.named_modules() if m in inside}
        if set(state.fsdp_modules.values()) != inside:
            state.fsdp_modules = live
            state.automicrobatch_fsdp_hook_handles = []
        if not state.automicrobatch_fsdp_hook_handles:
            self._batch_hooks.enter_context(_upstream.sync_hooks(state))
        # Composer has no vote between a unit's last backward operation and its reduce-scatter.
        vote = _upstream.vote(state)
        for root in self._roots:
            self._batch_hooks.enter_context(fsdp1.before_each_reduction(root, vote))
