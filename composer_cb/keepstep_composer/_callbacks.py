"""The public callbacks.

None has a `state_dict`: a sharded checkpoint that was written without it could not be resumed.
"""

from typing import Any

try:
    from composer import Callback, Event, Logger, State
except ModuleNotFoundError as error:
    raise ImportError("keepstep_composer needs Composer. Install keepstep's `composer` extra.") from error

from keepstep import _config
from keepstep._config import Option
from keepstep_composer import _sync_hooks
from keepstep_composer._job import Job


class _Events(_config.Options, Callback):
    """The first keepstep callback of a trainer runs the guards of all, so their order does not matter."""

    _job: Job | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_job"}

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.INIT:
            ours = [callback for callback in state.callbacks if isinstance(callback, _Events)]
            if not any(callback._job for callback in ours):
                self._job = Job(state, logger, ours, [_sync_hooks.SyncHooks])
                # Last, so that it sees what the user's callbacks did at the same event.
                state.callbacks[:] = [*(c for c in state.callbacks if c is not self), self]
        if self._job:
            try:
                self._job.on_event(event)
            except BaseException:
                if event in (Event.INIT, Event.BEFORE_LOAD):  # the user gets no Trainer to close
                    self.close(state, logger)
                raise

    def close(self, state: State, logger: Logger) -> None:
        if self._job and self._job.state is state:
            vars(self).pop("_job").close()


class KeepStep(_Events):
    """All of keepstep's guards. Each option is True, False, or a dict of that guard's arguments."""

    def __init__(
        self,
        *,
        train_mode: Option = True,
        loss_cycle_guard: Option = True,
        auto_microbatch: Option = True,
        lockstep: Option = True,
        parameter_guard: Option = True,
        hang_report: Option = True,
        sync_hooks: Option = True,
        health_check: Option = True,
        exact_resume: Option = True,
    ) -> None:
        self._requests = _config.bundle(locals())


class TrainMode(_config.TrainModeOptions, _Events):
    """Keeps what trains in train mode, and frozen teachers and frozen BatchNorm in eval."""


class LossCycleGuard(_config.LossCycleGuardOptions, _Events):
    """Repairs a loss that holds its own model, and stops a loss that bypasses DDP."""


class SyncHooks(_config.SyncHooksOptions, _Events):
    """Keeps Composer's FSDP out-of-memory hooks installed for every batch."""


class AutoMicrobatch(_config.AutoMicrobatchOptions, _Events):
    """When any rank runs out of memory, all ranks redo the batch with less, to the same result."""


class ParameterGuard(_config.ParameterGuardOptions, _Events):
    """Lets frozen tables regrow, and stops trainable parameters from being replaced unnoticed."""


class HangReport(_config.HangReportOptions, _Events):
    """Turns a deadlock into an error, on every rank, that names its cause."""


class HealthCheck(_config.HealthCheckOptions, _Events):
    """Catches what would make a run finish wrong: NaN, shared samples, settings that differ, and more."""


class ExactResume(_config.ExactResumeOptions, _Events):
    """Resumes with each rank's own random state, at its own place in the epoch."""


class Lockstep(_config.LockstepOptions, _Events):
    """Lets ranks skip layers, call them in any order, have no loss, or run out of data."""
