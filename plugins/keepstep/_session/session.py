"""The session: all that an adapter calls during a job."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch.optim import Optimizer

from keepstep._config import winning_requests
from keepstep._data.epoch import Epoch
from keepstep._data.source import Source
from keepstep._distributed import wait_for_device
from keepstep._errors import UnsupportedError
from keepstep._guards import (
    GUARDS,
    AutoMicrobatch,
    ElasticResume,
    ExactResume,
    Guard,
    HangReport,
    Lockstep,
    LossCycleGuard,
    TrainMode,
    entry,
)
from keepstep._guards.base import Checkpoint
from keepstep._session import unguarded
from keepstep._session.between_jobs import remembered
from keepstep._session.epoch_peers import EpochPeers
from keepstep._session.events import Event, MicrobatchSizeResumed
from keepstep._session.guards import Guards
from keepstep._session.needs import Needs
from keepstep._session.ranks import Ranks
from keepstep._session.running_loop import RunningLoop
from keepstep._session.shards import ShardLoader
from keepstep._session.update import Update, gate
from keepstep._step import Host, LoopSpec, Result, Step
from keepstep._tensors import is_capturing


class Session:
    """The guards of one job. All ranks make the same calls in the same order, unless a method says not."""

    def __init__(self, host: Host, callbacks: Iterable[object], extra: Sequence[type[Guard]] = ()) -> None:
        """It picks ours out of the trainer's `callbacks`. `extra` are guards for this trainer alone."""
        self.needs = Needs()
        self._host = host
        self._guards = Guards(host, on_change=self._work_out_needs)
        self.ranks = Ranks(host, self._guards)
        self._epoch_peers = EpochPeers(self._guards, self.ranks)
        self._loop: RunningLoop | None = None
        self._logged: dict[str, float] = {}
        self._remembers = False

        requests = winning_requests(callbacks)
        with ExitStack() as undo:
            undo.callback(self.close)
            self._guards.create([*GUARDS, *extra], requests)
            self.ranks.announce(requests)
            self._guards.check_trainer()
            if host.spec.remembers_state:
                self._remembers = True
                self._load(remembered.get(host.model, {}), None)
            undo.pop_all()

    @property
    def shards(self) -> ShardLoader | None:
        """It is None if the trainer is to load its sharded checkpoints by itself."""
        return self._guards.find(ElasticResume)

    def emit(self, *events: Event | MicrobatchSizeResumed) -> None:
        """Tells the session and its guards what the trainer has done, or is about to do."""
        for event in events:
            if isinstance(event, MicrobatchSizeResumed):
                self._guards.call("microbatch_size_resumed", *event)
            elif event is Event.LOGGING:
                self._log_metrics()
            elif event in (Event.BETWEEN_STEPS, Event.WITHIN_STEP):
                if self._loop:
                    self._loop.deliver_signals(self.needs.steps, event is Event.WITHIN_STEP)
            elif event is Event.TRAINING_ENDED:
                self._end_training()
            elif event is Event.COUNTING_BATCHES:
                self._check(is_training=True)
            elif event is Event.BEFORE_SAVING:
                self._wait_for_final_weights()
            elif event is Event.ENGINE_READY:
                self._guards.call(event.value)
                # Guards that need a loop may still switch off, so they are announced as it starts.
                if not self.needs.loops:
                    self._guards.announce()
            else:
                self._guards.call(event.value)

    @contextmanager
    def loop(self, spec: LoopSpec, patience: float = 120) -> Iterator[None]:
        """Surrounds a loop of the trainer, with its validation. An exception leaves it on all ranks.

        Unless the ranks are connected already, they are just for this loop, within `patience` seconds.
        """
        with ExitStack() as cleanup:
            if self.ranks.coordinator is None:
                cleanup.push(self.ranks.connection)
                self.ranks.connect(patience)
            self._check(spec.is_training)
            if not (self.ranks.coordinator and self.needs.loops):
                yield
                return
            loop = RunningLoop(self._host, self._guards, spec, self.ranks.coordinator, cleanup)
            self._set_loop(loop)
            cleanup.callback(self._set_loop, None)
            loop.start()
            yield
            loop.end()
        loop.tell_summary()

    def epoch(self, source: Source | Iterable[object], is_training: bool = True) -> Epoch:
        """Returns an iterator over a loader's batches, which gives NO_BATCH once only peers have any left.

        Checkpoints keep the place in the latest training epoch, and the first one after a load goes on there.
        """
        if not isinstance(source, Source):
            source = Source([source])
        resume = None
        if is_training and (guard := self._guards.find(ExactResume)):
            resume = guard.resume
        return Epoch(source, is_training, self._epoch_peers, resume)

    def train(self, step: Step) -> Result:
        """Adds a batch's gradient, in as many passes and attempts as that takes."""
        if self.needs.steps and is_capturing():
            raise UnsupportedError(
                "A guarded step cannot be captured in a CUDA graph: its replays would skip the ranks' votes. "
                "Capture only the model, or pass auto_microbatch=False and lockstep=False."
            )
        step.is_training = True
        self._guards.call("before_batch", step)
        if self._loop and self.needs.steps:
            result = self._loop.runner.train(step)
        else:
            result = unguarded.train_once(step)
        # A guard may keep the step, and must not keep its batch on the device with it.
        step.batch = None
        self._guards.call("after_batch", result)
        return result

    def evaluate(self, step: Step) -> Result:
        """Runs a batch with no backward. Eval mode and `no_grad` are the trainer's to set."""
        if self._loop and self.needs.steps:
            return self._loop.runner.evaluate(step)
        return unguarded.evaluate_once(step)

    def update(
        self, optimizer: Optimizer | None = None, clears_gradients: bool = False
    ) -> AbstractContextManager[Update]:
        """Surrounds the step of an optimizer, which may go ahead only if the update `is_allowed()`.

        `optimizer` is the one in the specs of the window's steps. If the block also `clears_gradients`, the
        next batch need not look for any, and a step on gradients that DDP has not averaged is refused.
        """
        window = None
        if self._loop:
            window = self._loop.runner.window_of(optimizer)
        cleared = None
        if clears_gradients and optimizer is None:
            cleared = self._host.optimizers()
        elif clears_gradients and optimizer is not None:
            cleared = [optimizer]
        return gate(self._guards, window, cleared)

    def collective(self, doing: str, advice: str) -> None:
        """Precedes a call that every rank must make, and raises on all unless all are `doing` it."""
        if report := self._guards.find(HangReport):
            report.agree(doing, advice)

    def state_dict(
        self, *, with_position: bool = True, loader_states: list[object] | None = None
    ) -> dict[str, object]:
        """Returns the checkpoint's `keepstep` entry, which is empty if there is nothing to keep.

        It is collective only `with_position`, which keeps each rank's place in the data, or with the
        `loader_states` that a trainer saves for rank 0 alone.
        """
        earlier = remembered.get(self._host.model, {})
        return entry.write(entry.collect(self._guards, Checkpoint(with_position, loader_states), earlier))

    def load_state_dict(
        self,
        state: object,
        *,
        loader_states: list[object] | None = None,
        with_position: bool = True,
        only_position: bool = False,
    ) -> None:
        """Takes the entry on every rank, or an empty dict if the checkpoint that is resumed has none.

        Rank 0's `loader_states` are replaced, in their list, by this rank's own. A trainer that stores the
        place in the data apart from the rest loads that not `with_position`, and then `only_position`.
        """
        checkpoint = Checkpoint(with_position, loader_states)
        parts = entry.read(state, list(self._guards), checkpoint)
        if not only_position:
            self._load(parts, checkpoint)
        elif guard := self._guards.find(ExactResume):
            guard.load(parts.get(guard.part), checkpoint)

    def close(self, error: BaseException | None = None) -> None:
        """Removes all that was installed. An error is told to all ranks, and raised as they share it."""
        with ExitStack() as cleanup:
            for guard in self._guards:
                cleanup.push(guard.cleanup)
            try:
                self.ranks.disconnect(error)
            finally:
                guards = list(self._guards)
                self._guards.clear()
                if self._remembers:
                    model = self._host.model
                    remembered[model] = entry.collect(guards, None, remembered.get(model, {}))

    def _load(self, parts: Mapping[str, object], checkpoint: Checkpoint | None) -> None:
        self._guards.for_each(lambda guard: guard.load(parts.get(guard.part), checkpoint))

    def _check(self, is_training: bool) -> None:
        self._guards.check_trainer()
        self._guards.check_engine(is_training)
        self._guards.announce()

    def _set_loop(self, loop: RunningLoop | None) -> None:
        self._loop = loop
        self._epoch_peers.set_loop(loop)
        self._work_out_needs()

    def _work_out_needs(self) -> None:
        kinds = {type(guard) for guard in self._guards}
        loop = self._loop
        self.needs = Needs(
            loops=any(guard.communicates for guard in self._guards),
            position=ExactResume in kinds,
            uneven_ranks=Lockstep in kinds,
            padding=Lockstep in kinds and self._host.spec.world_size > 1,
            remedies=AutoMicrobatch in kinds,
            same_calls=HangReport in kinds,
            start_hooks=TrainMode in kinds,
            model_binding=LossCycleGuard in kinds,
            votes=loop is not None,
            steps=loop is not None and any(guard.runs_steps for guard in self._guards),
            backward_without_loss=loop is not None and loop.runner.passes.stands_in,
        )

    def _log_metrics(self) -> None:
        """Hands the host what the guards have done, if that has changed."""
        found = {}
        if self._loop:
            found = self._loop.metrics()
        if found and found != self._logged:
            self._host.log_metrics(dict(found))
        self._logged = found

    def _end_training(self) -> None:
        if self._loop:
            self._loop.runner.coordinator.end_together()
        self._guards.call("training_ended")

    def _wait_for_final_weights(self) -> None:
        """A save on another thread would not hear of an abort, so the device must have caught up first."""
        self._guards.call("before_saving")
        coordinator = self.ranks.coordinator
        if coordinator and coordinator.size > 1:
            wait_for_device(coordinator.device)
