"""One Trainer: its session, what each of Composer's events means to it, and where its loops enter it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from composer import Callback, Logger, State
from composer import Event as ComposerEvent

from keepstep._session import Event, Session
from keepstep_composer import _upstream
from keepstep_composer._batches import Batches
from keepstep_composer._checkpoints import Checkpoints
from keepstep_composer._evaluation import Evaluation
from keepstep_composer._host import ComposerHost, loop_spec
from keepstep_composer._prediction import Prediction
from keepstep_composer._resume import Resume
from keepstep_composer._training import Training

_PATIENCE_SECONDS = 30

_EVENTS = {
    ComposerEvent.INIT: [Event.BEFORE_TRAIN_MODE],
    ComposerEvent.BEFORE_LOAD: [Event.MODEL_READY],
    ComposerEvent.FIT_START: [Event.MODEL_READY, Event.ENGINE_READY, Event.BEFORE_TRAIN_MODE],
    ComposerEvent.BATCH_START: [Event.BATCH_STARTED],
    ComposerEvent.BEFORE_TRAIN_BATCH: [Event.TRAINERS_ATTEMPT_STARTED],
    ComposerEvent.BEFORE_FORWARD: [Event.BEFORE_FORWARD],
    ComposerEvent.AFTER_BACKWARD: [Event.AFTER_BACKWARD],
    ComposerEvent.BATCH_END: [Event.BATCH_ENDED, Event.LOGGING],
    ComposerEvent.BATCH_CHECKPOINT: [Event.BETWEEN_STEPS],
    ComposerEvent.FIT_END: [Event.TRAINING_ENDED, Event.RELEASE_MODEL, Event.AFTER_TRAIN_MODE],
    ComposerEvent.EVAL_STANDALONE_START: [Event.MODEL_READY, Event.ENGINE_READY, Event.BEFORE_TRAIN_MODE],
    ComposerEvent.EVAL_BEFORE_ALL: [Event.BEFORE_TRAIN_MODE],
    ComposerEvent.EVAL_BATCH_END: [Event.BETWEEN_STEPS],
    ComposerEvent.EVAL_END: [Event.LOGGING],
    ComposerEvent.EVAL_AFTER_ALL: [Event.AFTER_TRAIN_MODE],
    ComposerEvent.EVAL_STANDALONE_END: [Event.AFTER_TRAIN_MODE],
    ComposerEvent.PREDICT_BATCH_END: [Event.BETWEEN_STEPS],
    ComposerEvent.PREDICT_END: [Event.LOGGING],
}


class Job:
    def __init__(
        self, state: State, logger: Logger, callbacks: Sequence[Callback], extra: Sequence[type[Any]]
    ) -> None:
        self.state = state
        self._host = ComposerHost(state, logger)
        self._session = session = Session(self._host, callbacks, extra)
        self._patches = ExitStack()
        self._training: Training | None = None
        self._prediction: Prediction | None = None
        self._is_running = False
        with ExitStack() as undo:
            undo.callback(self.close)
            self._checkpoints = Checkpoints(state, session, self._patches)
            self._patches.enter_context(_upstream.optional_in_resumption_files(callbacks))
            self._resume: Resume | None = None
            if session.needs.loops or session.needs.position:
                self._resume = Resume(state, session, self._patches)
                self._take_over("_train_loop", partial(self._run_loop, "_train_loop"))
                self._take_over("eval", partial(self._run_loop, "eval"))
            if session.needs.remedies:
                self._take_over("predict", self._predict)
            if state.fsdp_config is not None:
                session.emit(Event.BEFORE_SHARDING_CHILDREN)
            undo.pop_all()

    def close(self) -> None:
        with self._patches:
            self._session.close()

    def _take_over(self, name: str, method: object) -> None:
        """It does without `replaced`, which would keep the Trainer alive."""
        setattr(self._host.trainer(), name, method)
        self._patches.callback(self._give_back, name)

    def _give_back(self, name: str) -> None:
        getattr(self._host.trainer(), "__dict__", {}).pop(name, None)

    @contextmanager
    def _running(self, is_training: bool) -> Iterator[None]:
        with self._session.loop(loop_spec(self.state, is_training), _PATIENCE_SECONDS):
            self._is_running = True
            try:
                yield
            finally:
                self._is_running = False
                self._training = None

    def _run_loop(self, name: str, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        trainer = self._host.trainer()
        if self._is_running:  # an evaluation within a fit
            return getattr(type(trainer), name)(trainer, *args, **kwargs)
        is_training = name != "eval"
        with self._running(is_training), ExitStack() as patches:
            if session.needs.steps:
                if getattr(self.state, "automicrobatch_fsdp_hook_handles", None):
                    _upstream.remove_sync_hooks(self.state)
                batches = Batches(trainer, session, patches, is_training)
                self._training = Training(trainer, session, self._host.device(), batches, patches)
                Evaluation(trainer, session, batches, patches)
            if self._resume and is_training:
                self._resume.follow(trainer, patches)
            return getattr(type(trainer), name)(trainer, *args, **kwargs)

    def _predict(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self._host.trainer()
        with ExitStack() as patches:
            if not self._is_running:
                patches.enter_context(self._running(is_training=False))
            self._prediction = Prediction(trainer, self._session, patches)
            try:
                return type(trainer).predict(trainer, *args, **kwargs)
            finally:
                self._prediction = None

    def on_event(self, event: ComposerEvent) -> None:
        self._session.emit(*_EVENTS.get(event, ()))
        if event is ComposerEvent.BEFORE_BACKWARD and self._training:
            self._training.before_backward()
        elif event is ComposerEvent.PREDICT_BEFORE_FORWARD and self._prediction:
            self._prediction.before_forward()
        # At FIT_START too, because 'auto' or the dataloader may be given to fit().
        elif event in (ComposerEvent.AFTER_LOAD, ComposerEvent.FIT_START):
            self._checkpoints.resume_microbatch_size(is_last_chance=event is ComposerEvent.FIT_START)
