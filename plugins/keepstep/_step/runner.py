"""Runs the batches of one loop."""

from contextlib import ExitStack, nullcontext

from keepstep._distributed import Coordinator
from keepstep._engines.topology import Topology
from keepstep._remedies.ladder import Ladder
from keepstep._remedies.shortages import Shortages
from keepstep._remedies.splitting import Splitting
from keepstep._step.attempts import Attempts
from keepstep._step.interface import Host, Result, Step
from keepstep._step.merging import with_fillers
from keepstep._step.passes import PassRunner
from keepstep._step.state.saver import StateSaver
from keepstep._step.window import Window


class Runner:
    """Guards change its `passes` and `ladder`, and put what they install for the loop on its `cleanup`."""

    def __init__(
        self, host: Host, coordinator: Coordinator, topology: Topology, cleanup: ExitStack, is_training: bool
    ) -> None:
        self.is_training = is_training  # whether the loop has training batches at all
        self.coordinator, self.topology, self.cleanup = coordinator, topology, cleanup
        self.passes = PassRunner(coordinator.device)
        self.ladder = Ladder([Splitting(host)])  # by default only the trainer's own microbatches are cut
        self.retries = 0
        self._shortages = Shortages(host, coordinator.rank)
        self.evaluates_alone = False  # for ranks that need not have equally many batches
        others = [each.model for each in topology.trained_beside]
        saver = StateSaver(coordinator.device, host.model, others, host.holders)
        self.window, self._evaluation = (Window(host, topology, saver, mode) for mode in (True, False))
        cleanup.enter_context(self.window.outside)

    def train(self, step: Step) -> Result:
        """Adds a batch's gradient. Collective."""
        engine, step.label, step.is_training = self.topology.engine, step.label or "train", True
        if self.window.add(step):
            self.passes.open_window()
            if self.window.count == 2 and self.ladder.is_on:
                self._shortages.note_early_step(self.window, step.batch)
        with engine.accumulating() if step.skips_sync and engine.closes_window() is None else nullcontext():
            result = self._run(step, self.window, self.coordinator, self.passes)
        self.passes.skipped_batches += self.passes.is_uneven
        return result

    def evaluate(self, step: Step) -> Result:
        """Collective, unless it `evaluates_alone`."""
        step.label, device = step.label or "eval", self.coordinator.device
        self._evaluation.add(step)
        if self.evaluates_alone:
            return self._run(step, self._evaluation, Coordinator(device), PassRunner(device))
        return self._run(step, self._evaluation, self.coordinator, self.passes)

    def _run(self, step: Step, window: Window, ranks: Coordinator, passes: PassRunner) -> Result:
        attempts = Attempts(window, self._evaluation, ranks, passes, self.ladder, self._shortages)
        try:
            result = attempts.run()
        except BaseException:
            window.end_batch(keeps_batches=False)
            raise
        finally:
            self.retries += attempts.retries
        window.end_batch(keeps_batches=attempts.may_redo)
        return result._replace(logged=with_fillers(result.logged, ranks)) if passes.is_uneven else result

    def metrics(self) -> dict[str, float]:
        """Counts since the loop began, but for those that are still zero, and the remedies that were used."""
        found = {name: n for name, n in ({"retries": self.retries} | self.passes.metrics()).items() if n}
        found |= {k: v for remedy in self.ladder.remedies for k, v in remedy.metrics(self.retries).items()}
        return {f"keepstep/{name}": float(value) for name, value in found.items()}

    def summary(self) -> list[str]:
        redone = [
            f"Attempts redone: {self.retries}.",
            *filter(None, (r.summary() for r in self.ladder.remedies)),
        ]
        return [" ".join(redone)] * bool(self.retries) + self.passes.summary()
