"""HangReport: turns a deadlock into an error that names its cause, and catches ranks that drift apart.

On each rank a `watchdog` thread notices when the main thread stands still, and tells its neighbours what the
rank has issued (`heartbeats`). If two have diverged, one rank asks all where they are (`surveys`, `stacks`).
If that shows a deadlock (`diagnosis`), the job is aborted with a table of the ranks and some `advice`.
Between two runs no watchdog is there, so a collective call holds a `roll_call`. `drift` compares the weights.
Under `keepstep run`, `own_loop` keeps a watchdog on whatever the script does outside a trainer.
"""

from collections.abc import Callable, Mapping

from keepstep._distributed import Failure, GroupCoordinator
from keepstep._errors import HangError
from keepstep._guards.base import Guard
from keepstep._guards.hang_report.drift import Drift
from keepstep._guards.hang_report.report_file import write_report
from keepstep._guards.hang_report.watchdog import Watchdog
from keepstep._report import rank_table
from keepstep._step import Runner, Step


class HangReport(Guard):
    """In a job of one process it never gets a coordinator, and does nothing."""

    communicates = True

    def set_up(self) -> None:
        self._coordinator: GroupCoordinator | None = None
        # Each running loop has one. An evaluation inside training adds a second, and only the last is used.
        self._drifts: list[Drift] = []

    def connected(self, coordinator: GroupCoordinator) -> None:
        self._coordinator = coordinator
        coordinator.cleanup.callback(self._disconnected)
        if coordinator.explain is not None:
            return  # Another session shares the coordinator, and its watchdog is running.
        watchdog = Watchdog(coordinator, self.host, self.options.slow_after, "Lockstep" in self.requests)
        # It ends with the connection and not with the loop, so that it also watches the ranks' last vote.
        coordinator.cleanup.callback(watchdog.close)
        coordinator.stop.on_cause = self._write_report

    def _disconnected(self) -> None:
        self._coordinator = None

    def loop_started(self, runner: Runner) -> None:
        longest_gap = self.options.check_drift_every
        if self._coordinator is None or not longest_gap or runner.spec.is_trial:
            return
        drift = Drift(self.host, self._coordinator, longest_gap)
        self._drifts.append(drift)
        runner.cleanup.callback(self._drifts.remove, drift)

    def weights_loaded(self) -> None:
        if self._drifts:
            self._drifts[-1].is_left_out = True

    def before_batch(self, step: Step) -> None:
        if self._drifts:
            self._drifts[-1].is_left_out = False

    def batch_ended(self) -> None:
        if self._drifts:
            self._drifts[-1].batch_ended()

    def training_ended(self) -> None:
        if self._drifts:
            self._drifts[-1].training_ended()

    def loop_ended(self) -> None:
        self.training_ended()

    def agree(self, doing: str, advice: str) -> None:
        """Collective: it precedes what a user may begin on some ranks only, and then raises on all ranks."""
        coordinator = self._coordinator
        if coordinator is not None:
            coordinator.note = doing
            coordinator.agree(doing, advice)
            coordinator.note = ""

    def compare(self, flags: Mapping[str, bool], advice: Callable[[], str]) -> None:
        """Collective: ranks call it before their loops branch on `flags`. If those differ, all raise."""
        coordinator = self._coordinator
        if coordinator is None:
            return
        rows = coordinator.distinct(list(flags.values()))
        if len(rows) == 1:
            return
        differing = []
        for index, (name, value) in enumerate(flags.items()):
            if len({row[index] for row in rows}) > 1:
                differing.append(f"{name} = {value}")
        gathered = coordinator.gather((", ".join(differing), advice()))
        headline = f"Ranks disagree at step {self.host.step_count()}, and would take different paths."
        table = rank_table({rank: values for rank, (values, _) in enumerate(gathered)})
        # Only a rank that has changed a flag may know who did it, and its advice is then the longest.
        fullest_advice = max((text for _, text in gathered), key=len)
        raise HangError(f"{headline}\n{table}\n{fullest_advice}")

    def _write_report(self, cause: Failure) -> None:
        job = "end"
        if self._coordinator is not None:
            job = self._coordinator.mailbox.name
        write_report(cause, self.options.report_dir, self.host.spec.directory, job)
