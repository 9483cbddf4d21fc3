"""HangReport: turns a deadlock into an error that names its cause, and catches ranks that drift apart."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

from keepstep._distributed import Failure, GroupCoordinator
from keepstep._errors import HangError
from keepstep._guards.base import Guard
from keepstep._guards.hang_report.drift import Drift
from keepstep._guards.hang_report.watchdog import Watchdog
from keepstep._patching import replaced
from keepstep._report import logger, rank_table
from keepstep._step import Runner

# A report holds an error's text. `push_to_hub` leaves out a name that begins with an underscore.
_FOLDER = "_keepstep"


class HangReport(Guard):
    communicates = True
    _coordinator: GroupCoordinator | None = None
    _drift: Drift | None = None

    def connected(self, coordinator: GroupCoordinator) -> None:
        coordinator.cleanup.enter_context(replaced(self, "_coordinator", coordinator))
        if "survey" not in coordinator.mailbox.topics:  # otherwise another session's thread is watching
            watch = Watchdog(coordinator, self.host, self.options.slow_after, "Lockstep" in self.requests)
            coordinator.cleanup.callback(watch.close)  # it also watches the ranks' last meeting
            coordinator.stop.on_cause = self._write

    def loop_started(self, runner: Runner) -> None:
        if self._coordinator and (gap := self.options.check_drift_every) and not runner.spec.is_trial:
            runner.cleanup.enter_context(replaced(self, "_drift", Drift(self.host, self._coordinator, gap)))

    def batch_ended(self) -> None:
        if self._drift:
            self._drift.batch_ended()

    def training_ended(self) -> None:
        if self._drift:
            self._drift.training_ended()

    def loop_ended(self) -> None:
        self.training_ended()

    def agree(self, doing: str, advice: str) -> None:
        """Before something collective that a user may have begun on some ranks only. Collective."""
        if coordinator := self._coordinator:
            coordinator.note = doing
            coordinator.agree(doing, advice)
            coordinator.note = ""

    def compare(self, flags: Mapping[str, bool], advice: Callable[[], str]) -> None:
        """Raises on all ranks unless all have set the same flags, on which their loops branch. Collective."""
        rows = self._coordinator.distinct(list(flags.values())) if self._coordinator else []
        differing = [place for place, column in enumerate(zip(*rows, strict=True)) if len(set(column)) > 1]
        if self._coordinator and differing:
            names = list(flags)
            own = ", ".join(f"{names[place]} = {flags[names[place]]}" for place in differing)
            told = self._coordinator.gather((own, advice()))
            headline = f"Ranks disagree at step {self.host.step_count()}, and would take different paths."
            table = rank_table({rank: each[0] for rank, each in enumerate(told)})
            raise HangError("\n".join([headline, table, max((each[1] for each in told), key=len)]))

    def _write(self, cause: Failure) -> None:
        """On one rank, in case the launcher loses the output."""
        job = self._coordinator.mailbox.name[-6:] if self._coordinator else "end"
        folder = Path(self.options.report_dir or Path(self.host.spec.directory, _FOLDER))
        path = folder / f"keepstep-{time.strftime('%Y%m%d-%H%M%S')}-{job}.txt"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{cause.kind}: {cause.message}\n")
            logger.warning("keepstep: HangReport: the job stops. The reason is also in %s.", path)
        except OSError as error:
            logger.warning("keepstep: HangReport could not write %s: %s", path, error)
