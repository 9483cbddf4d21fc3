"""All that an adapter implements (Host, Step) and calls (Session). See docs/extending.md."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from operator import methodcaller
from typing import Any, TypeVar

from torch import Tensor, nn

from keepstep._config import Origin, winning_requests
from keepstep._containers.batches import mapped, tensors
from keepstep._data.bookmark import Bookmark
from keepstep._data.padding import Padding
from keepstep._data.plain_loop import LoopResume
from keepstep._data.reading import Fetching
from keepstep._distributed import (
    Coordinator,
    GroupCoordinator,
    Handshake,
    Phase,
    Unreachable,
    connect,
    is_out_of_memory,
    wait_for_device,
)
from keepstep._engines import FSDP1, FSDP2, Zero
from keepstep._engines.topology import Topology, is_distributed
from keepstep._errors import ConfigurationError, OutOfMemoryError, UnsupportedError
from keepstep._frames import runs_a_step
from keepstep._guards import (
    GUARDS,
    AutoMicrobatch,
    ElasticResume,
    ExactResume,
    Guard,
    HangReport,
    Lockstep,
    TrainMode,
    entry,
)
from keepstep._guards.hang_report.roll_call import expect_all_ranks
from keepstep._guards.loss_cycle_guard import LossCycleGuard, cut_and_tell
from keepstep._heap import instances_of
from keepstep._integrations import pairs, stock_models, stock_trainers
from keepstep._integrations.packing import Packing
from keepstep._integrations.trl import RunningMetrics
from keepstep._patching import replaced
from keepstep._remedies.splitting.known import Witness
from keepstep._report import say, warn
from keepstep._step import NO_BATCH, Branch, FusedStep, Host, Logged, Microbatch, Result, Runner, Step
from keepstep._step.state.batch.snapshot import OuterState
from keepstep._step.state.loss_function.closure import Closure
from keepstep._tensors import is_capturing
from keepstep._tree import unwrapped, watching_registrations
from keepstep._unsaveable import refuse_to_save

__all__ = ["NO_BATCH", "Branch", "FusedStep", "Guard", "Host", "Logged", "Microbatch", "Result", "Session"]
__all__ += ["FSDP1", "FSDP2", "AutoMicrobatch", "ElasticResume", "HangReport", "Lockstep", "Padding", "Zero"]
__all__ += ["Closure", "cut_and_tell", "is_distributed", "save_remembered", "tensors", "unwrapped", "warn"]
__all__ += ["LossCycleGuard", "Packing", "RunningMetrics", "expect_all_ranks", "mapped", "say"]
__all__ += [
    "Bookmark",
    "ExactResume",
    "Fetching",
    "LoopResume",
    "OuterState",
    "Step",
    "TrainMode",
    "Witness",
    "instances_of",
    "pairs",
    "stock_models",
    "stock_trainers",
]

GuardT = TypeVar("GuardT", bound=Guard)


class Session:
    """The guards of one job. All ranks make the same calls in the same order, unless a method says not."""

    def __init__(self, host: Host, callbacks: Iterable[object], *own_guards: type[Guard]) -> None:
        self.host, self.cleanup = host, ExitStack()
        self.coordinator: Coordinator | None = None
        self.runner: Runner | None = None  # during a loop, if any guard communicates
        self.padding: Padding | None = None  # during a loop, if ranks may have different numbers of batches
        self.was_aborted = self._remembers = False
        self._guards: list[Guard] = []
        self._connection, self._logged = ExitStack(), dict[str, float]()
        requests = winning_requests(callbacks)
        with ExitStack() as undo:
            undo.callback(self.close)
            self._guards.extend(k(host, requests) for k in (*GUARDS, *own_guards) if k.__name__ in requests)
            self._handshake = Handshake(requests) if host.world_size > 1 and self.communicates else None
            self._for_each(self._check_host)
            undo.pop_all()

    @property
    def communicates(self) -> bool:
        return any(guard.communicates for guard in self._guards)

    @property
    def runs_steps(self) -> bool:
        """Whether the loop's batches must go through `train` and `evaluate`."""
        return self.runner is not None and any(guard.runs_steps for guard in self._guards)

    def find(self, kind: type[GuardT]) -> GuardT | None:
        return next((guard for guard in self._guards if isinstance(guard, kind)), None)

    def notify(self, hook: Callable[..., None], *args: Any) -> None:
        """Calls a hook, such as `Guard.model_ready`, on each guard."""
        self._for_each(methodcaller(hook.__name__, *args))

    def _for_each(self, call: Callable[[Guard], object]) -> None:
        """A guard never runs half-working: it raises if it was named, and otherwise switches off."""
        for guard in self._guards:
            try:
                call(guard)
            except UnsupportedError as error:
                self._switch_off(guard)
                if guard.origin is Origin.NAMED:
                    raise UnsupportedError(f"{type(guard).__name__} cannot run: {error}") from error
                warn(f"{type(guard).__name__} is off: {error}")

    def _switch_off(self, guard: Guard) -> None:
        self._guards = [other for other in self._guards if other is not guard]
        guard.cleanup.close()

    def _check_host(self, guard: Guard) -> None:
        if guard.communicates or isinstance(guard, ExactResume):
            self.host.check_loops()
        if guard.runs_steps:
            self.host.check_steps()

    def check(self, is_training: bool) -> None:
        """Turns away the guards that cannot work with the engine as it is now. `start` does it too."""
        self._for_each(self._check_host)
        topology = functools.cache(lambda: Topology(self.host.wrapped()))
        self._for_each(lambda guard: guard.check(topology(), is_training) if guard.communicates else None)

    def connect(self, patience: float = 120) -> None:
        """Until `close`, one rank's exception reaches all. Peers get `patience` seconds to turn up."""
        handshake, self._handshake = self._handshake, None
        if handshake:
            handshake.verify(patience)
        if not self.communicates:
            return
        try:
            coordinator = self._connection.enter_context(connect(self.host.device(), self.host.world_size))
        except Unreachable as failure:
            self._go_on_without_votes(failure)
            return
        self._connection.enter_context(replaced(self, "coordinator", coordinator))
        if isinstance(coordinator, GroupCoordinator):
            coordinator.stop.before_abort.append(lambda: refuse_to_save(self.host.wrapped()))
            self.notify(Guard.connected, coordinator)

    def _go_on_without_votes(self, failure: Unreachable) -> None:
        voting = [guard for guard in self._guards if guard.communicates]
        problem = (
            f"keepstep's ranks talk through gloo, which {failure}\n"
            "Set GLOO_SOCKET_IFNAME to a network interface through which all hosts reach each other."
        )
        for guard in voting:
            if guard.origin is Origin.NAMED:
                raise ConfigurationError(f"{type(guard).__name__} cannot run: {problem}") from None
        for guard in voting:
            self._switch_off(guard)
        if not failure.is_repeated:
            names = ", ".join(type(guard).__name__ for guard in voting)
            warn(f"The job goes on without {names}, and without all checks that compare ranks: {problem}")

    @contextmanager
    def start(self, is_training: bool, holds_signals: bool = True, patience: float = 120) -> Iterator[None]:
        """Around a loop of the trainer. Unless `connect` was called, the ranks are connected just for it."""
        with ExitStack() as cleanup:
            if self.coordinator is None:
                cleanup.push(self._connection)
                self.connect(patience)
            self.check(is_training)
            runner = self._start_runner(cleanup, is_training, holds_signals)
            yield
            if runner is None:
                return
            runner.coordinator.end_together()
            self.notify(Guard.loop_ended)
            runner.coordinator.exchange([])
            runner.coordinator.signals.deliver()
        if lines := runner.summary():
            say("\n  ".join(["In this run:", *lines]))

    def _start_runner(self, cleanup: ExitStack, is_training: bool, holds_signals: bool) -> Runner | None:
        if not ((coordinator := self.coordinator) and self.communicates):
            return None
        topology, has_peers = Topology(self.host.wrapped()), coordinator.size > 1
        if any(guard.runs_steps for guard in self._guards):
            if is_training:
                topology.watch_others(cleanup)
            cleanup.enter_context(replaced(coordinator, "runs_all_steps", True))
        runner = Runner(self.host, coordinator, topology, cleanup, is_training)
        cleanup.enter_context(replaced(self, "runner", runner))
        cleanup.enter_context(watching_registrations())
        self.notify(Guard.loop_started, runner)
        if has_peers and self.find(Lockstep):
            cleanup.enter_context(replaced(self, "padding", Padding(coordinator)))
        is_holding = has_peers and holds_signals and coordinator.signals.hold(self.host.signals())
        # Where the trainer restores them, a late signal stays held, and cannot break into a last save.
        if is_holding and not self.host.restores_signal_handlers:
            cleanup.push(coordinator.signals.release)
        return runner

    def batches(self, own: Iterable[Any]) -> Iterator[Any]:
        """This rank's batches and then, under Lockstep, NO_BATCH until every rank is done."""
        return self.padding.until_all_are_done(own) if self.padding else iter(own)

    def include(self, modules: Sequence[nn.Module]) -> None:
        """Modules outside the model that steps call, so that a retry puts back their state too."""
        if self.runner:
            self.runner.window.saver.include(modules)

    def train(self, step: Step) -> Result:
        """Adds a batch's gradient, in as many passes and attempts as it takes."""
        if self.runs_steps and is_capturing():
            raise UnsupportedError(
                "A guarded step cannot be captured in a CUDA graph: its replays would skip the ranks' votes. "
                "Capture only the model, or pass auto_microbatch=False and lockstep=False."
            )
        self.notify(Guard.before_batch, step)
        result = self.runner.train(step) if self.runner and self.runs_steps else _run_once(step, True)
        step.batch = None  # a guard may keep the step
        self.notify(Guard.after_batch, result)
        return result

    def evaluate(self, step: Step) -> Result:
        return self.runner.evaluate(step) if self.runner and self.runs_steps else _run_once(step, False)

    def evaluation_started(self, lengths: Hashable | None, is_padded: bool = True) -> bool:
        """`lengths` of this rank's loaders, or None if unknown. Returns whether ranks may differ in them.

        Unless it `is_padded`, a rank that is out of batches leaves the loop, also under Lockstep.
        """
        if not (runner := self.runner):
            return False
        own = -1 if lengths is None else hash(lengths)
        may_differ = any(other == -1 or other != own for (other,) in runner.coordinator.exchange([own]))
        runner.ladder.agree(runner.coordinator)
        # With replicated weights, uneven ranks work without keepstep. They must not wait for votes.
        runner.evaluates_alone = may_differ and not (
            (is_padded and self.padding) or runner.topology.needs_peers
        )
        return may_differ

    @property
    def stands_in(self) -> bool:
        """Whether a rank with no loss runs backward all the same."""
        return self.runner is not None and self.runner.passes.stands_in

    def backward_target(self, loss: Tensor | None, terms: Any) -> Any:
        """For a FusedStep, before backward. `terms` is what the trainer adds up to the `loss`."""
        passes = self.runner and self.runner.passes
        target = passes.backward_target(loss, terms) if passes else terms
        return passes.placeholder() if passes and target is None else target

    def backward_ended(self) -> None:
        """Completes the gradients, for a trainer whose hooks look at them before the pass ends."""
        if self.runner:
            self.runner.passes.backward_ended()

    @property
    def has_gradient(self) -> bool:
        """False if the window is closed and no rank had a loss in it. Then call `skip_step` instead."""
        return not (self.runner and self.runner.window.is_closed) or self.runner.passes.has_gradient

    def skip_step(self) -> None:
        if self.runner:
            self.runner.window.skip_step()

    @contextmanager
    def optimizer_step(self, clears_gradients: bool = False) -> Iterator[None]:
        """Around the update of the weights, which can be neither undone nor split."""
        try:
            with self.runner.window.stepping() if clears_gradients and self.runner else nullcontext():
                yield
        except Exception as error:
            if not is_out_of_memory(error, certainly=True):
                raise
            raise OutOfMemoryError(
                "Out of memory in optimizer.step, or elsewhere past the point of no return. A smaller "
                "microbatch cannot help, and the weights may be partly updated: resume from a checkpoint. "
                f"{error}"
            ) from error

    def deliver_signals(self, is_accumulating: bool = False) -> None:
        """Between batches, runs the handlers of the signals that any rank has received.

        Not within an optimizer step, because a checkpoint would lose the gradients of its batches so far.
        `is_accumulating` tells that, unless the session runs the steps and so knows.
        """
        if self.runner:
            if not self.runs_steps:  # otherwise the batch's own votes have carried them
                self.runner.coordinator.exchange([])
            if self.runner.window.is_closed if self.runs_steps else not is_accumulating:
                self.runner.coordinator.signals.deliver()

    def end_training(self) -> None:
        """No training batch remains, and the trainer's hooks may now save or change the model."""
        if self.runner:
            self.runner.coordinator.end_together()
        self.notify(Guard.training_ended)

    def log_metrics(self) -> None:
        """Hands the host what the guards have done, if that has changed. Any rank may call it alone."""
        found = self.runner.metrics() if self.runner else {}
        if found and found != self._logged:
            self.host.log_metrics(dict(found))
        self._logged = found

    def before_saving(self) -> None:
        """Returns once the weights are final. A save on another thread would not hear of an abort."""
        self.notify(Guard.before_saving)
        if self.coordinator and self.coordinator.size > 1:
            wait_for_device(self.coordinator.device)

    def save(self, checkpoint: dict[str, Any]) -> None:
        """Adds the `keepstep` entry, if there is anything to keep."""
        entry.add(checkpoint, entry.collect(checkpoint, self.host.model, self._guards))

    def load(self, checkpoint: dict[str, Any] | None) -> None:
        """Before `start`. With None, the model's sessions in this process hand on what they have learnt."""
        self._remembers |= checkpoint is None
        earlier = entry.remembered.get(self.host.model, {})
        parts = earlier if checkpoint is None else entry.read(checkpoint, self._guards)
        self._for_each(lambda guard: guard.load(parts.get(guard.part), checkpoint or {}))

    def close(self, error: BaseException | None = None) -> None:
        """Removes everything. With an error, tells all ranks of it, and raises the form that they share."""
        stop = self.coordinator.stop if isinstance(self.coordinator, GroupCoordinator) else None
        with ExitStack() as stack:
            for guard in self._guards:
                stack.push(guard.cleanup)
            stack.push(self.cleanup)
            try:
                if error is not None:
                    self._connection.__exit__(type(error), error, error.__traceback__)
                self._connection.close()
            finally:
                self.was_aborted = bool(stop and stop.phase is Phase.ABORTED)
                guards, self._guards = self._guards, []
                if self._remembers:
                    entry.remembered[self.host.model] = entry.collect({}, self.host.model, guards)


def save_remembered(checkpoint: dict[str, Any], model: nn.Module) -> None:
    """Like `Session.save`, after the session has closed."""
    entry.add(checkpoint, entry.collect(checkpoint, model, ()))


@runs_a_step
def _run_once(step: Step, is_training: bool) -> Result:
    """No guard needs more of a batch than the trainer itself would do."""
    with step.around_pass() as logged:
        loss, outputs = step.forward(step.batch)
        if is_training and step.has_zero_grad:
            step.zero_grad()
        if is_training and loss is not None:
            step.backward(loss)
    return Result(None if loss is None else loss.detach(), outputs, logged)
