"""One call of train, evaluate or predict: its session, and where the Trainer's loops enter it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from keepstep import bind_model
from keepstep._patching import replaced, wrapped
from keepstep._session import Guard, HangReport, Lockstep, LossCycleGuard, Session
from keepstep_transformers._checkpoints import Checkpoints, saving_at_once_on_signal
from keepstep_transformers._control import Control
from keepstep_transformers._data import TrainingBatches
from keepstep_transformers._evaluation import Evaluation
from keepstep_transformers._host import TrainerHost
from keepstep_transformers._training import Training


class Job:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._host = trainer, TrainerHost(trainer)
        self.session = Session(self._host, trainer.callback_handler.callbacks)
        self._patches, self._loop = self.session.cleanup, ExitStack()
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
            session.connect(patience=trainer.args.ddp_timeout)
            session.load(None)
            self._patches.enter_context(wrapped(trainer, "log", self._log))
            if session.find(LossCycleGuard) and hasattr(type(self._host.model), "get_base_model"):
                # sentence-transformers would put the wrapper inside PEFT's shell, and so inside itself.
                self._patches.enter_context(replaced(trainer, "override_model_in_loss", bind_model))
            Evaluation(trainer, session, self._start_evaluating, self._patches)
            with self._loop:
                yield
                session.log_metrics()
                if self._host.unlogged:  # `predict` logs nothing itself
                    trainer.log({})
        except BaseException as error:
            session.close(error)
            raise
        session.close()

    @contextmanager
    def training(self, checkpoint: str | None) -> Iterator[None]:
        trainer, session = self._trainer, self.session
        with self.evaluating():
            has_peers = session.find(Lockstep) and trainer.args.world_size > 1
            self._batches = TrainingBatches(trainer, session, self._patches) if has_peers else None
            self._host.checkpoint = str(checkpoint or "")
            Checkpoints(trainer, session, checkpoint, self._patches)
            self._patches.enter_context(wrapped(trainer.callback_handler, "call_event", self._call_event))
            yield

    def _start_evaluating(self) -> None:
        if not self._has_started:
            self._start(is_training=False)

    def _start(self, is_training: bool) -> None:
        """The engine has only now taken the model."""
        self._has_started = True
        self.session.notify(Guard.model_ready)
        self.session.notify(Guard.engine_ready)
        self._loop.enter_context(self.session.start(is_training))
        self.session.include(self._host.modules_beside())

    def _call_event(self, call: Any, event: str, *args: Any, **kwargs: Any) -> Any:
        trainer, session = self._trainer, self.session
        if event == "on_train_begin":
            self._start(is_training=True)
            self._training = Training(trainer, session, self._batches, self._patches)
            if (report := session.find(HangReport)) and trainer.args.world_size > 1:
                self._control = Control(trainer, session, report, self._patches)
            if session.runner and trainer.args.world_size > 1:
                self._patches.enter_context(saving_at_once_on_signal())
        elif event == "on_train_end":
            session.end_training()
        control = call(event, *args, **kwargs)
        if self._control and event in ("on_substep_end", "on_evaluate"):
            self._control.compare(control)
        if event in ("on_step_end", "on_substep_end"):
            session.notify(Guard.batch_ended)
            session.deliver_signals(is_accumulating=event == "on_substep_end")
        return control

    def _log(self, log: Any, logs: dict[str, float], *args: Any, **kwargs: Any) -> Any:
        """Our metrics join the trainer's own. A call just for them would cancel the next that is due."""
        self.session.log_metrics()
        ours, self._host.unlogged = self._host.unlogged, {}
        result = log(both := logs | ours if ours else logs, *args, **kwargs)
        # `evaluate` returns what `log` has added to its dict.
        logs.update({name: value for name, value in both.items() if name not in ours})
        return result
