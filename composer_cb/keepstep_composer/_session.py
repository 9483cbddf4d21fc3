"""The guards of one Trainer, and what each of Composer's events means to them."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from composer import Callback, Event, Logger, State
from composer.utils import dist

from keepstep._guards.loss_cycle_guard import LossCycleGuard
from keepstep._guards.parameter_guard import ParameterGuard
from keepstep._guards.registry import GUARDS
from keepstep._guards.train_mode import TrainMode
from keepstep._settings import winning_requests
from keepstep._suite import Run, Suite
from keepstep._tree import unwrapped
from keepstep_composer import _upstream
from keepstep_composer._auto_microbatch import ComposerMicrobatch
from keepstep_composer._loops.stage import Loops
from keepstep_composer._sync_hooks import SyncHooks

# Composer calls train() on the whole model after, or between, these events.
_BEFORE_BLANKET_TRAIN = {
    Event.INIT,
    Event.FIT_START,
    Event.EVAL_BEFORE_ALL,
    Event.EVAL_STANDALONE_START,
}
_AFTER_BLANKET_TRAIN = {Event.EVAL_AFTER_ALL, Event.EVAL_STANDALONE_END, Event.FIT_END}


class Session:
    def __init__(self, state: State, callbacks: Sequence[Callback]) -> None:
        self.state = state
        run = Run(
            unwrapped(state.model),
            lambda: state.model,
            lambda: state.optimizers,
            dist.get_world_size(),
            lambda: int(state.timestamp.batch),
        )
        self._suite = Suite(
            run,
            winning_requests(callbacks),
            GUARDS
            | {"AutoMicrobatch": partial(ComposerMicrobatch, state), "SyncHooks": partial(SyncHooks, state)},
        )
        with ExitStack() as cleanup:
            cleanup.callback(self._suite.close)
            cleanup.enter_context(_upstream.optional_in_resumption_files(callbacks))
            self._loops = Loops(state, self._suite, cleanup)
            self._cleanup = cleanup.pop_all()

    def on_event(self, event: Event, logger: Logger) -> None:
        suite = self._suite
        if event is Event.BEFORE_FORWARD:
            suite.before_forward()
        elif event is Event.BEFORE_BACKWARD and self._loops.training:
            self._loops.training.before_backward()
        elif event is Event.AFTER_BACKWARD:
            suite.after_backward()
        elif event in (Event.BATCH_END, Event.EVAL_END):
            if event is Event.BATCH_END:
                suite.batch_ended()
            if metrics := suite.new_metrics():
                logger.log_metrics(metrics)
        elif event in (Event.BATCH_CHECKPOINT, Event.EVAL_BATCH_END):
            self._loops.deliver_signals()
        elif event is Event.INIT:
            if self.state.fsdp_config is not None and (cycles := suite.find(LossCycleGuard)):
                cycles.cut_aliases()
        elif event in (Event.BEFORE_LOAD, Event.FIT_START, Event.EVAL_STANDALONE_START):
            suite.model_ready()
            if event is not Event.BEFORE_LOAD:
                suite.engine_ready()
        elif event is Event.FIT_END and (parameters := suite.find(ParameterGuard)):
            parameters.stop_watching()
        if train_mode := suite.find(TrainMode):
            if event in _BEFORE_BLANKET_TRAIN:
                train_mode.observe()
            elif event in _AFTER_BLANKET_TRAIN:
                train_mode.hold()
        for guard in (suite.find(ComposerMicrobatch), suite.find(SyncHooks)):
            if guard:
                guard.on_event(event)

    def close(self) -> None:
        self._cleanup.close()
