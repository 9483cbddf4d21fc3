"""One Trainer: its session, what each of Composer's events means to that, and where its loops enter it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from composer import Callback, Logger, State, Trainer
from composer import Event as ComposerEvent

from keepstep._session import Event, Session
from keepstep_composer import _votes
from keepstep_composer._batches import Batches
from keepstep_composer._checkpoints import Checkpoints, optional_in_resumption_files
from keepstep_composer._evaluation import guard_evaluations
from keepstep_composer._host import ComposerHost
from keepstep_composer._prediction import Prediction
from keepstep_composer._resume import Resume
from keepstep_composer._training import Training

# So long does a rank wait, at the start of a loop, for its peers to say which guards they run.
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
    """It lasts from the Trainer's constructor until its `close`, through any number of loops.

    Composer also closes a Trainer that is collected. Patches of Composer's modules keep a Job alive, so
    nothing that a Job holds between loops may refer to the Trainer.
    """

    def __init__(
        self, state: State, logger: Logger, callbacks: Sequence[Callback], extra: Sequence[type[Any]]
    ) -> None:
        """`callbacks` and `extra` are as for a Session."""
        self.state = state
        self._host = ComposerHost(state, logger)
        self._session = Session(self._host, callbacks, extra)
        self._patches = ExitStack()
        self._resume: Resume | None = None
        self._is_in_loop = False
        # These two are None between loops.
        self._training: Training | None = None
        self._prediction: Prediction | None = None
        with ExitStack() as undo:
            undo.callback(self.close)
            self._checkpoints = Checkpoints(state, self._session, self._patches)
            self._patches.enter_context(optional_in_resumption_files(callbacks))
            self._take_over_loops()
            if state.fsdp_config is not None:
                self._session.emit(Event.BEFORE_SHARDING_CHILDREN)
            undo.pop_all()

    def on_event(self, event: ComposerEvent) -> None:
        self._session.emit(*_EVENTS.get(event, ()))
        if event is ComposerEvent.BEFORE_BACKWARD and self._training:
            self._training.before_backward()
        elif event is ComposerEvent.PREDICT_BEFORE_FORWARD and self._prediction:
            self._prediction.before_forward()
        elif event is ComposerEvent.AFTER_LOAD:
            self._checkpoints.resume_microbatch_size()
        elif event is ComposerEvent.FIT_START:
            # 'auto' or the loader may have been given only to `fit`. A later fit resumes nothing.
            self._checkpoints.resume_microbatch_size()
            self._checkpoints.forget_loaded()

    def close(self) -> None:
        with self._patches:
            self._session.close()

    def _trainer(self) -> Trainer:
        trainer = self._host.trainer()
        assert trainer is not None
        return trainer

    def _take_over_loops(self) -> None:
        """No event surrounds a loop that raises, and one rank's exception must reach the others."""
        needs = self._session.needs
        if needs.loops or needs.position:
            self._resume = Resume(self.state, self._session, self._patches)
            self._take_over("_train_loop", partial(self._run_loop, "_train_loop"))
            self._take_over("eval", partial(self._run_loop, "eval"))
        if needs.remedies:
            self._take_over("predict", self._predict)

    def _take_over(self, name: str, method: Callable[..., object]) -> None:
        """It does without `replaced`, which would keep the Trainer alive."""
        setattr(self._trainer(), name, method)
        self._patches.callback(self._give_back, name)

    def _give_back(self, name: str) -> None:
        trainer = self._host.trainer()
        if trainer is not None:
            vars(trainer).pop(name, None)

    @contextmanager
    def _session_loop(self, is_training: bool) -> Iterator[None]:
        with self._session.loop(self._host.loop_spec(is_training), _PATIENCE_SECONDS):
            self._is_in_loop = True
            try:
                yield
            finally:
                self._is_in_loop = False
                self._training = None

    def _run_loop(self, name: str, *args: object, **kwargs: object) -> object:
        """Runs the Trainer's method of that name, whose arguments a subclass may have changed."""
        trainer = self._trainer()
        loop = getattr(type(trainer), name)
        if self._is_in_loop:
            # A callback evaluates in the middle of a fit, whose patches serve for that too.
            return loop(trainer, *args, **kwargs)
        is_training = name == "_train_loop"
        with self._session_loop(is_training), ExitStack() as patches:
            if self._session.needs.steps:
                self._take_over_batches(trainer, patches, is_training)
            if self._resume and is_training:
                self._resume.follow(trainer, patches)
            return loop(trainer, *args, **kwargs)

    def _take_over_batches(self, trainer: Trainer, patches: ExitStack, is_training: bool) -> None:
        # The session's votes take the place of Composer's, which a rank that has failed would not answer.
        if _votes.has_hooks(self.state):
            _votes.remove_hooks(self.state)
        batches = Batches(trainer, self._session, patches, is_training)
        self._training = Training(trainer, self._session, self._host.device(), batches, patches)
        guard_evaluations(trainer, self._session, batches, patches)

    def _predict(self, *args: object, **kwargs: object) -> object:
        trainer = self._trainer()
        predict: Callable[..., object] = type(trainer).predict
        with ExitStack() as patches:
            if not self._is_in_loop:
                patches.enter_context(self._session_loop(is_training=False))
            self._prediction = Prediction(self.state, self._session, patches)
            try:
                return predict(trainer, *args, **kwargs)
            finally:
                self._prediction = None
