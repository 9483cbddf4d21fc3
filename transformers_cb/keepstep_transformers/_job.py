"""One call of `train`, `evaluate` or `predict`: its session, and where the Trainer's loops enter that."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from transformers import Trainer, TrainerControl

from keepstep import bind_model
from keepstep._patching import replaced, wrapped
from keepstep._session import Event, Session
from keepstep_transformers._checkpoints import Checkpoints, saving_at_once_on_signal
from keepstep_transformers._control import ControlCheck
from keepstep_transformers._data import TrainingData
from keepstep_transformers._evaluation import Evaluation
from keepstep_transformers._host import TrainerHost, loop_spec
from keepstep_transformers._training import Training
from keepstep_transformers._upstream import UsersModes


class Job:
    """It is used once, by `evaluating` or by `training`, and takes all of its patches away at the end."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._host = TrainerHost(trainer)
        self.session = Session(self._host, trainer.callback_handler.callbacks)
        self._patches = ExitStack()
        # The session's loop begins in the middle of the Trainer's call, so no `with` can surround it.
        self._loop = ExitStack()
        self._has_started_loop = False
        self._training: Training | None = None
        self._control_check: ControlCheck | None = None

    @property
    def can_start_again(self) -> bool:
        """Whether a failed job has left the weights and process groups intact. It is alike on all ranks."""
        has_updated = self._training is not None and self._training.has_updated
        return not (has_updated or self.session.ranks.were_aborted)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Surrounds `evaluate` or `predict`. An error on one rank leaves it on all. Collective."""
        with self._patches:
            try:
                self.session.ranks.connect(patience=self._trainer.args.ddp_timeout)
                self._patch_for_evaluation()
                with self._loop:
                    yield
                    self._log_last_metrics()
            except BaseException as error:
                self.session.close(error)
                raise
            self.session.close()

    @contextmanager
    def training(self, checkpoint: str | None) -> Iterator[None]:
        """Surrounds the training loop, with its evaluations. It resumes from the folder `checkpoint`."""
        with self.evaluating():
            data = TrainingData(self._trainer, self.session, self._patches)
            Checkpoints(self._host, self.session, data, checkpoint, self._patches)
            call_event = partial(self._call_event, data, UsersModes(self._trainer))
            self._patches.enter_context(wrapped(self._trainer.callback_handler, "call_event", call_event))
            yield

    def _patch_for_evaluation(self) -> None:
        trainer = self._trainer
        self._patches.enter_context(wrapped(trainer, "log", self._log))
        is_peft_model = hasattr(type(self._host.model), "get_base_model")
        if self.session.needs.model_binding and is_peft_model:
            # sentence-transformers would put the engine's wrapper inside PEFT's model, and so inside itself.
            self._patches.enter_context(replaced(trainer, "override_model_in_loss", bind_model))
        Evaluation(trainer, self.session, self._before_evaluation_batch, self._patches)

    def _before_evaluation_batch(self) -> None:
        """An evaluation within training is part of the training's loop."""
        if not self._has_started_loop:
            self._start_loop(is_training=False)

    def _start_loop(self, is_training: bool) -> None:
        """The Trainer hands the model to its engine inside its own loop, so this cannot come any earlier."""
        self._has_started_loop = True
        self.session.emit(Event.MODEL_READY, Event.ENGINE_READY)
        self._loop.enter_context(self.session.loop(loop_spec(self._trainer, is_training)))

    def _start_training(self, data: TrainingData) -> None:
        self._start_loop(is_training=True)
        self._training = Training(self._trainer, self.session, data, self._patches)
        if self._trainer.args.world_size == 1:
            return
        if self.session.needs.same_calls:
            self._control_check = ControlCheck(self._trainer, self.session, self._patches)
        if self.session.needs.votes:
            self._patches.enter_context(saving_at_once_on_signal())

    def _call_event(
        self,
        data: TrainingData,
        modes: UsersModes,
        call: Callable[..., TrainerControl],
        event: str,
        *args: object,
        **kwargs: object,
    ) -> TrainerControl:
        """Acts before or after all callbacks, so that the place of ours in the list does not matter."""
        if event == "on_train_begin":
            with modes.shown():
                self._start_training(data)
        elif event == "on_train_end":
            self.session.emit(Event.TRAINING_ENDED)

        control = call(event, *args, **kwargs)

        # The loop may branch after these two with no call of `_maybe_log_save_evaluate` in between.
        if self._control_check is not None and event in ("on_substep_end", "on_evaluate"):
            self._control_check.compare(control)
        if event == "on_step_end":
            self.session.emit(Event.BATCH_ENDED, Event.BETWEEN_STEPS)
        elif event == "on_substep_end":
            self.session.emit(Event.BATCH_ENDED, Event.WITHIN_STEP)
        return control

    def _log(
        self, log: Callable[..., object], logs: dict[str, float], *args: object, **kwargs: object
    ) -> object:
        """Adds our metrics to the trainer's own.

        They get no call of their own during training, since each `log` clears `control.should_log`.
        """
        self.session.emit(Event.LOGGING)
        ours = self._host.unlogged
        if not ours:
            return log(logs, *args, **kwargs)
        self._host.unlogged = {}
        both = logs | ours
        result = log(both, *args, **kwargs)
        # `log` adds entries such as "epoch" to its argument, and `evaluate` returns that same dict.
        logs.update({name: value for name, value in both.items() if name not in ours})
        return result

    def _log_last_metrics(self) -> None:
        """Without this, the metrics of `predict` would be lost, because that logs nothing."""
        self.session.emit(Event.LOGGING)
        if self._host.unlogged:
            self._trainer.log({})
