"""HangReport: turns a deadlock into an error that names its cause, and catches ranks that drift apart."""

import time
from contextlib import ExitStack
from pathlib import Path

from torch import nn

from keepstep._distributed.coordinator import GroupCoordinator
from keepstep._distributed.failures import Failure
from keepstep._engines.replicas import replicas
from keepstep._guards.hang_report.drift import check_drift
from keepstep._guards.hang_report.watch import Watch
from keepstep._patching import replaced
from keepstep._report import logger
from keepstep._settings import Origin
from keepstep._suite import Guard, Run, Stage
from keepstep._tree import ModuleTree


class HangReport(Guard):
    communicates = True

    def __init__(
        self,
        run: Run,
        origin: Origin,
        report_dir: str | None = None,
        slow_after: float | None = None,
        check_drift_every: int | None = None,
    ) -> None:
        super().__init__(run, origin)
        self._report_dir, self._slow_after = report_dir, slow_after
        self._check_drift_every = check_drift_every
        self._coordinator: GroupCoordinator | None = None
        self._watch: Watch | None = None
        self._stage: Stage | None = None
        self._batches = 0

    def connected(self, coordinator: GroupCoordinator, cleanup: ExitStack) -> None:
        watch = Watch(
            coordinator, self.run.step, self._names, self._slow_after, "Lockstep" not in self.run.requested
        )
        coordinator.cleanup.callback(watch.close)  # it also watches the ranks' last meeting
        coordinator.stop.on_cause = self._write
        cleanup.enter_context(replaced(self, "_coordinator", coordinator))
        cleanup.enter_context(replaced(self, "_watch", watch))

    def stage_started(self, stage: Stage) -> None:
        stage.cleanup.enter_context(replaced(self, "_stage", stage))

    def _names(self) -> dict[nn.Module, str]:
        return ModuleTree(self.run.wrapped()).names

    def batch_ended(self) -> None:
        self._batches += 1
        stage, every = self._stage, self._check_drift_every
        if stage and self._coordinator and every and self._batches % every == 0:
            check_drift(stage.coordinator, replicas(stage.engine, self._names()), self.run.step())

    def before_syncing(self, key: str) -> None:
        """Before a logged value is reduced over the ranks. Collective."""
        if self._coordinator and self._watch:
            doing = f"logging {key!r} with sync_dist=True"
            self._watch.note = doing
            self._coordinator.agree(doing, "Log the same keys, in the same order, on every rank.")
            self._watch.note = ""

    def _write(self, cause: Failure) -> None:
        """On one rank, in case the launcher loses the output."""
        job = self._coordinator.mailbox.name[-6:] if self._coordinator else "end"
        path = (
            Path(self._report_dir or self.run.directory)
            / f"keepstep-{time.strftime('%Y%m%d-%H%M%S')}-{job}.txt"
        )
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{cause.kind}: {cause.message}\n")
            logger.warning("keepstep: HangReport: the job stops. The reason is also in %s.", path)
        except OSError as error:
            logger.warning("keepstep: HangReport could not write %s: %s", path, error)
