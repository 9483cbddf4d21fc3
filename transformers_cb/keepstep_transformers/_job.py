"""One call of train, evaluate or predict: its session, and where the Trainer's loops enter it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from keepstep import bind_model
from keepstep._patching import replaced, wrapped
from keepstep._session import Event, Session
from keepstep_transformers._checkpoints import Checkpoints, saving_at_once_on_signal
from keepstep_transformers._control import Control
from keepstep_transformers._data import TrainingData
from keepstep_transformers._evaluation import Evaluation
from keepstep_transformers._host import TrainerHost, loop_spec
from keepstep_transformers._training import Training


class Job:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._host = trainer, TrainerHost(trainer)
        self.session = Session(self._host, trainer.callback_handler.callbacks)
        self._patches = ExitStack()
        self._loop = ExitStack()
        self._training: Training | None = None
        self._control: Control | None = None
        self._has_started = False

    @property
    def has_updated(self) -> bool:
        """Whether the optimizer may have touched the weights. The same on all ranks."""
        return bool(self._training and self._training.has_updated)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        trainer, session = self._trainer, self.session
        try:
            session.ranks.connect(patience=trainer.args.ddp_timeout)
            self._patches.enter_context(wrapped(trainer, "log", self._log))
            if session.needs.model_binding and hasattr(type(self._host.model), "get_base_model"):
                # sentence-transformers would put the wrapper inside PEFT's shell, and so inside itself.
                self._patches.enter_context(replaced(trainer, "override_model_in_loss", bind_model))
            Evaluation(trainer, session, self._start_evaluating, self._patches)
            with self._loop:
                yield
                session.emit(Event.LOGGING)
                if self._host.unlogged:  # `predict` logs nothing itself
                    trainer.log({})
        except BaseException as error:
            with self._patches:
                session.close(error)
            raise
        with self._patches:
            session.close()

    @contextmanager
    def training(self, checkpoint: str | None) -> Iterator[None]:
        trainer, session = self._trainer, self.session
        with self.evaluating():
            self._data = TrainingData(trainer, session, self._patches)
            self._host.checkpoint = str(checkpoint or "")
            Checkpoints(self._host, session, self._data, checkpoint, self._patches)
            self._patches.enter_context(wrapped(trainer.callback_handler, "call_event", self._call_event))
            yield

    def _start_evaluating(self) -> None:
        if not self._has_started:
            self._start(is_training=False)

    def _start(self, is_training: bool) -> None:
        """The engine has only now taken the model."""
        self._has_started = True
        self.session.emit(Event.MODEL_READY, Event.ENGINE_READY)
        self._loop.enter_context(self.session.loop(loop_spec(self._trainer, is_training)))

    def _call_event(self, call: Any, event: str, *args: Any, **kwargs: Any) -> Any:
        trainer, session = self._trainer, self.session
        if event == "on_train_begin":
            self._start(is_training=True)
            self._training = Training(trainer, session, self._data, self._patches)
            if session.needs.same_calls and trainer.args.world_size > 1:
                self._control = Control(trainer, session, self._patches)
            if session.needs.votes and trainer.args.world_size > 1:
                self._patches.enter_context(saving_at_once_on_signal())
        elif event == "on_train_end":
            session.emit(Event.TRAINING_ENDED)
        control = call(event, *args, **kwargs)
        if self._control and event in ("on_substep_end", "on_evaluate"):
            self._control.compare(control)
        if event == "on_step_end":
            session.emit(Event.BATCH_ENDED, Event.BETWEEN_STEPS)
        elif event == "on_substep_end":
            session.emit(Event.BATCH_ENDED, Event.WITHIN_STEP)
        return control

    def _log(self, log: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        """Our metrics join the trainer's own. A call just for them would cancel the next that is due."""
        self.session.emit(Event.LOGGING)
        ours, self._host.unlogged = self._host.unlogged, {}
        result = log(both := logs | ours if ours else logs, *args, **kwargs)
        # `evaluate` returns what `log` has added to its dict.
        logs.update({name: value for name, value in both.items() if name not in ours})
        return result
