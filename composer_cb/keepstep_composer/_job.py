"""One Trainer: its session, what each of Composer's events means to it, and where its loops enter it."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from composer import Callback, Event, Logger, State

from keepstep._patching import replaced
from keepstep._session import AutoMicrobatch, ExactResume, Guard, Session
from keepstep_composer import _upstream
from keepstep_composer._batches import Batches
from keepstep_composer._evaluation import Evaluation
from keepstep_composer._host import ComposerHost
from keepstep_composer._prediction import Prediction
from keepstep_composer._resume import Resume
from keepstep_composer._saved_size import SavedSize
from keepstep_composer._sync_hooks import SyncHooks
from keepstep_composer._training import Training

_HOOKS: dict[Event, list[Any]] = {
    Event.INIT: [Guard.before_train_mode],
    Event.BEFORE_LOAD: [Guard.model_ready],
    Event.FIT_START: [Guard.model_ready, Guard.engine_ready, Guard.before_train_mode],
    Event.BEFORE_FORWARD: [Guard.before_forward],
    Event.AFTER_BACKWARD: [Guard.after_backward],
    Event.BATCH_END: [Guard.batch_ended],
    Event.EVAL_BEFORE_ALL: [Guard.before_train_mode],
    Event.EVAL_AFTER_ALL: [Guard.after_train_mode],
    Event.FIT_END: [Guard.release_model, Guard.after_train_mode],
    Event.EVAL_STANDALONE_START: [Guard.model_ready, Guard.engine_ready, Guard.before_train_mode],
    Event.EVAL_STANDALONE_END: [Guard.after_train_mode],
}


class Job:
    def __init__(self, state: State, logger: Logger, callbacks: Sequence[Callback]) -> None:
        self.state, self._host = state, ComposerHost(state, logger)
        self.session = session = Session(self._host, callbacks, SyncHooks)
        self._training: Training | None = None
        self._prediction: Prediction | None = None
        self._is_running = False
        with ExitStack() as undo:
            undo.callback(session.close)
            guard = session.find(AutoMicrobatch)
            self._saved_size = SavedSize(state, guard, session.cleanup) if guard else None
            session.cleanup.enter_context(_upstream.optional_in_resumption_files(callbacks))
            has_loops = session.communicates or session.find(ExactResume)
            self._resume = Resume(state, session) if has_loops else None
            for name in ("_train_loop", "eval") if has_loops else ():
                # Not with `replaced`, which would keep the Trainer alive.
                setattr(self._host.trainer(), name, partial(self._run_loop, name))
                session.cleanup.callback(self._unpatch, name)
            if guard:
                self._host.trainer().predict = self._predict
                session.cleanup.callback(self._unpatch, "predict")
            if state.fsdp_config is not None:
                session.notify(Guard.before_sharding_children)
            undo.pop_all()

    def _unpatch(self, name: str) -> None:
        getattr(self._host.trainer(), "__dict__", {}).pop(name, None)

    def _run_loop(self, name: str, *args: Any, **kwargs: Any) -> Any:
        session, trainer = self.session, self._host.trainer()
        if self._is_running:  # an evaluation within a fit
            return getattr(type(trainer), name)(trainer, *args, **kwargs)
        with session.start(is_training=name != "eval", patience=30), ExitStack() as patches:
            patches.enter_context(replaced(self, "_is_running", True))
            if session.runs_steps:
                if hooks := session.find(SyncHooks):
                    patches.enter_context(replaced(hooks, "is_superseded", True))
                if getattr(self.state, "automicrobatch_fsdp_hook_handles", None):
                    _upstream.remove_sync_hooks(self.state)
                batches = Batches(trainer, session, patches, is_training=name != "eval")
                training = Training(trainer, session, batches, patches)
                patches.enter_context(replaced(self, "_training", training))
                Evaluation(trainer, session, batches, patches)
            if self._resume and name != "eval":
                self._resume.follow(trainer, patches)
            return getattr(type(trainer), name)(trainer, *args, **kwargs)

    def _predict(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self._host.trainer()
        with ExitStack() as patches:
            if not self._is_running:
                patches.enter_context(self.session.start(is_training=False, patience=30))
                patches.enter_context(replaced(self, "_is_running", True))
            prediction = Prediction(trainer, self.session, patches)
            patches.enter_context(replaced(self, "_prediction", prediction))
            return type(trainer).predict(trainer, *args, **kwargs)

    def on_event(self, event: Event) -> None:
        session = self.session
        if event is Event.FIT_END:
            session.end_training()
        for hook in _HOOKS.get(event, ()):
            session.notify(hook)
        if event is Event.BEFORE_BACKWARD and self._training:
            self._training.before_backward()
        elif event is Event.PREDICT_BEFORE_FORWARD and self._prediction:
            self._prediction.before_forward()
        elif event in (Event.BATCH_END, Event.EVAL_END, Event.PREDICT_END):
            session.log_metrics()
        elif event in (Event.BATCH_CHECKPOINT, Event.EVAL_BATCH_END, Event.PREDICT_BATCH_END):
            session.deliver_signals()
        # At FIT_START too, because 'auto' or the dataloader may be given to fit().
        elif event in (Event.AFTER_LOAD, Event.FIT_START) and self._saved_size:
            self._saved_size.resume(session, forgets=event is Event.FIT_START)
        if hooks := session.find(SyncHooks):
            hooks.on_event(event)
