"""The public callbacks. Each only carries options, and a Job does the work for all of a Trainer's.

None has a `state_dict`, because Composer could then not resume a sharded checkpoint that was written without
that callback.
"""

try:
    from composer import Callback, Event, Logger, State
except ModuleNotFoundError as error:
    raise ImportError("keepstep_composer needs Composer. Install keepstep's `composer` extra.") from error

from keepstep import _config
from keepstep._config import Option
from keepstep_composer import _sync_hooks
from keepstep_composer._job import Job


class _Callback(_config.Options, Callback):
    """The first keepstep callback of a trainer runs the guards of all, so their order does not matter."""

    _job: Job | None = None

    @property
    def has_job(self) -> bool:
        """Whether this is the callback that runs the guards."""
        return self._job is not None

    def __getstate__(self) -> dict[str, object]:
        """A copy or a pickle gets the options, and nothing of the running job."""
        return {key: value for key, value in vars(self).items() if key != "_job"}

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.INIT:
            self._start_job(state, logger)
        if self._job is None:
            return
        try:
            self._job.on_event(event)
        except BaseException:
            # These come from the Trainer's constructor, so the user gets no Trainer to close.
            if event in (Event.INIT, Event.BEFORE_LOAD):
                self.close(state, logger)
            raise

    def _start_job(self, state: State, logger: Logger) -> None:
        ours = [callback for callback in state.callbacks if isinstance(callback, _Callback)]
        if any(callback.has_job for callback in ours):
            return
        self._job = Job(state, logger, ours, [_sync_hooks.SyncHooks])
        # This callback goes last, so that it sees what the user's callbacks have done at the same event.
        others = [callback for callback in state.callbacks if callback is not self]
        state.callbacks[:] = [*others, self]

    def close(self, state: State, logger: Logger) -> None:
        job = self._job
        # An earlier Trainer with this callback may be collected late, and must not end its successor's job.
        if job is not None and job.state is state:
            del self._job
            job.close()


class KeepStep(_Callback):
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


class TrainMode(_config.TrainModeOptions, _Callback):
    """Keeps what trains in train mode, and frozen teachers and frozen BatchNorm in eval."""


class LossCycleGuard(_config.LossCycleGuardOptions, _Callback):
    """Repairs a loss that holds its own model, and stops a loss that bypasses DDP."""


class SyncHooks(_config.SyncHooksOptions, _Callback):
    """Keeps Composer's FSDP out-of-memory hooks installed for every batch."""


class AutoMicrobatch(_config.AutoMicrobatchOptions, _Callback):
    """When any rank runs out of memory, all ranks redo the batch with less, to the same result."""


class ParameterGuard(_config.ParameterGuardOptions, _Callback):
    """Lets frozen tables regrow, and stops trainable parameters from being replaced unnoticed."""


class HangReport(_config.HangReportOptions, _Callback):
    """Turns a deadlock into an error, on every rank, that names its cause."""


class HealthCheck(_config.HealthCheckOptions, _Callback):
    """Catches what would make a run finish wrong: NaN, shared samples, settings that differ, and more."""


class ExactResume(_config.ExactResumeOptions, _Callback):
    """Resumes with each rank's own random state, at its own place in the epoch."""


class Lockstep(_config.LockstepOptions, _Callback):
    """Lets ranks skip layers, call them in any order, have no loss, or run out of data."""
