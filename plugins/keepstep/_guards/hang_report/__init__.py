"""HangReport: turns a deadlock into an error that names its cause, and catches ranks that drift apart."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from keepstep._distributed import Coordinator, Failure, GroupCoordinator
from keepstep._engines import Replica, find_engine
from keepstep._errors import DriftError, HangError
from keepstep._guards.base import Guard
from keepstep._guards.hang_report.watch import Watch
from keepstep._patching import replaced
from keepstep._report import fingerprint, logger, rank_table
from keepstep._tensors import checksum
from keepstep._tree import ModuleTree


class HangReport(Guard):
    communicates = True
    _coordinator: GroupCoordinator | None = None
    _batches = 0

    def connected(self, coordinator: GroupCoordinator) -> None:
        coordinator.cleanup.enter_context(replaced(self, "_coordinator", coordinator))
        if "survey" not in coordinator.mailbox.topics:  # otherwise another session's thread is watching
            watch = Watch(coordinator, self.host, self.options.slow_after, "Lockstep" in self.requests)
            coordinator.cleanup.callback(watch.close)  # it also watches the ranks' last meeting
            coordinator.stop.on_cause = self._write

    def batch_ended(self) -> None:
        self._batches, every = self._batches + 1, self.options.check_drift_every
        if self._coordinator and every and self._batches % every == 0:
            replicas = find_engine(model := self.host.wrapped()).replicas(ModuleTree(model).names)
            _check_drift(self._coordinator, list(replicas), self.host.step_count())

    def before_syncing(self, name: str) -> None:
        advice = "Log the same keys, in the same order, on every rank."
        self.agree(f"logging {name!r} with sync_dist=True", advice)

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
        folder = Path(self.options.report_dir or self.host.directory)
        path = folder / f"keepstep-{time.strftime('%Y%m%d-%H%M%S')}-{job}.txt"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{cause.kind}: {cause.message}\n")
            logger.warning("keepstep: HangReport: the job stops. The reason is also in %s.", path)
        except OSError as error:
            logger.warning("keepstep: HangReport could not write %s: %s", path, error)


def _check_drift(coordinator: Coordinator, found: list[Replica], step: int) -> None:
    """Compares checksums of what should be equal across ranks. Collective, with one device sync."""
    checksums = [checksum(replica.values).to(coordinator.device) for replica in found]
    sums = torch.stack(checksums).tolist() if found else []
    # Ranks are compared if they hold the same shard of everything.
    shards = fingerprint([(replica.name, replica.shard) for replica in found])
    first: dict[int, tuple[int, int]] = {}
    for rank, (shard, digest) in enumerate(coordinator.exchange([shards, fingerprint(sums)])):
        other, expected = first.setdefault(shard, (rank, digest))
        if digest != expected:
            named = [(replica.name, value) for replica, value in zip(found, sums, strict=True)]
            pairs = zip(coordinator.share(named, other), coordinator.share(named, rank), strict=True)
            name = next(ours[0] for ours, theirs in pairs if ours != theirs)
            raise DriftError(
                f"Ranks {other} and {rank} have different values of {name} at step {step}. "
                "Look for code that changes a weight or a gradient on some ranks only, or for a "
                "learning rate that differs between them."
            )
