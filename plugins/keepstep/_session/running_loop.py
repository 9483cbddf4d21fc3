"""One run of a trainer's loop: its runner, its held signals, and its report."""

from contextlib import ExitStack
from functools import partial

from keepstep._distributed import Coordinator
from keepstep._engines.topology import Topology
from keepstep._guards import Guard
from keepstep._remedies import BatchRemedies, Ladder, Shortages
from keepstep._report import say
from keepstep._session.guards import Guards
from keepstep._step import Host, LoopSetup, LoopSpec, PassRunner, Runner
from keepstep._tree import watching_registrations


class RunningLoop:
    """It exists only while some guard communicates. All that it installs is entered on `cleanup`."""

    def __init__(
        self, host: Host, guards: Guards, spec: LoopSpec, coordinator: Coordinator, cleanup: ExitStack
    ) -> None:
        """Collective."""
        self._guards = guards
        self._coordinator = coordinator
        self._setup = LoopSetup(spec, coordinator, Topology(host.wrapped()), cleanup)
        if any(guard.runs_steps for guard in guards):
            if spec.is_training:
                self._setup.topology.begin_training(cleanup)
            cleanup.enter_context(coordinator.running_all_steps())
        cleanup.enter_context(watching_registrations())

        # A guard may replace either default.
        self.ladder = Ladder(host, options=None)
        self._passes = PassRunner(coordinator.device)
        guards.for_each(self._take_parts_of)
        remedies_for = partial(BatchRemedies, self.ladder, Shortages(host, coordinator.rank))
        self.runner = Runner(host, self._setup, self._passes, remedies_for)

    def _take_parts_of(self, guard: Guard) -> None:
        if ladder := guard.ladder():
            self.ladder = ladder
        if passes := guard.pass_runner(self._setup):
            self._passes = passes

    def start(self) -> None:
        """Collective."""
        self._guards.call("loop_started", self.runner)
        spec = self._setup.spec
        signals = self._coordinator.signals
        if self._coordinator.size == 1 or not spec.signals:
            return
        # Where the trainer restores the handlers, a late signal stays held, and cannot break a last save.
        if signals.hold(spec.signals) and not spec.restores_signal_handlers:
            self._setup.cleanup.push(signals.release)

    def deliver_signals(self, runs_steps: bool, is_within_step: bool) -> None:
        """Runs the handlers of the signals that any rank has received, unless gradients wait. Collective."""
        if runs_steps:
            # The batch's own votes have carried the signals, and the window knows best whether it is open.
            is_within_step = not self.runner.window.is_closed
        else:
            self._coordinator.exchange([])
        if not is_within_step:
            self._coordinator.signals.deliver()

    def end(self) -> None:
        """Collective."""
        self._coordinator.end_together()
        self._guards.call("loop_ended")
        # This vote carries a signal that has come since the last batch.
        self._coordinator.exchange([])
        self._coordinator.signals.deliver()

    def metrics(self) -> dict[str, float]:
        """Returns the counts since the loop began that are not zero, and the remedies that were used."""
        counts = {"retries": self.runner.retries, **self._passes.metrics()}
        found = {name: count for name, count in counts.items() if count}
        found |= self.ladder.metrics(self.runner.retries)
        return {f"keepstep/{name}": float(value) for name, value in found.items()}

    def tell_summary(self) -> None:
        lines = []
        if self.runner.retries:
            lines.append(" ".join([f"Attempts redone: {self.runner.retries}.", *self.ladder.summary()]))
        lines += self._passes.summary()
        if lines:
            say("\n  ".join(["In this run:", *lines]))
