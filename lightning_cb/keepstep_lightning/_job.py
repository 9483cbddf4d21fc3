"""One call of fit, validate, test or predict: its session, and where Lightning's loops enter it."""

from contextlib import ExitStack
from typing import Any

from keepstep import CheckpointError, NonFiniteError
from keepstep._patching import replaced, wrapped
from keepstep._session import Event, Session, warn
from keepstep_lightning import _checkpoints, _data, _logs, _modes
from keepstep_lightning._discovery import drop_stale_discoveries
from keepstep_lightning._evaluation import Evaluation
from keepstep_lightning._host import LightningHost, loop_spec
from keepstep_lightning._resume import Resume
from keepstep_lightning._training import Training


class Job:
    def __init__(self, trainer: Any) -> None:
        drop_stale_discoveries(trainer)
        self._trainer = trainer
        self._host = LightningHost(trainer)
        self.session = session = Session(self._host, trainer.callbacks)
        self._patches = ExitStack()
        self._after_abort = ExitStack()
        patch = self._patches.enter_context
        with ExitStack() as undo:
            undo.callback(self.close)
            # No callback hook runs after the module's own on_train_batch_start.
            patch(wrapped(trainer.strategy, "training_step", self._training_step))
            patch(wrapped(trainer.strategy, "setup", self._setup_strategy))
            if session.shards:
                _checkpoints.Loading(trainer, session.shards, self._patches)
            self._data = _data.TrainingData(trainer, session)
            self.resume: Resume | None = None
            if session.needs.position and trainer.state.fn == "fit":
                self.resume = Resume(trainer, self._data, self._patches)
                patch(wrapped(trainer.fit_loop, "run", self._run_and_keep_place))
            if session.needs.start_hooks:
                _modes.watch_start_hooks(trainer, session, self._patches)
            if session.needs.loops:
                patch(wrapped(trainer.strategy, "save_checkpoint", self._save_checkpoint))
                patch(wrapped(trainer.strategy, "barrier", self._barrier))
                patch(wrapped(trainer, "_run_stage", self._run_loop))
                patch(wrapped(trainer.fit_loop, "run", self._run_trial))
            self._even_lengths = patch(ExitStack())
            if session.needs.padding:
                _data.even_out_lengths(trainer, session, self._even_lengths)
            undo.pop_all()

    def _training_step(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        self.session.emit(Event.BEFORE_FORWARD)
        return step(*args, **kwargs)

    def _setup_strategy(self, setup: Any, trainer: Any) -> None:
        setup(trainer)
        self.session.emit(Event.ENGINE_READY)

    def _save_checkpoint(self, save: Any, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        save(checkpoint, filepath, *args, **kwargs)
        self._host.checkpoint = str(filepath)

    def _barrier(self, barrier: Any, *args: Any, **kwargs: Any) -> None:
        barrier(*args, **kwargs)
        if args == ("post_setup",):  # every rank that has keepstep has announced it by now
            self.session.ranks.connect(patience=2)

    def _run_and_keep_place(self, run: Any) -> None:
        """Takes the bookmarks when the loop ends, since a later save cannot count on the peers.

        Of all exceptions, only a signal that was held stops all ranks at the same point.
        """
        assert self.resume is not None
        try:
            run()
        except SystemExit:
            if self._trainer.received_sigterm and (self.session.needs.votes or self._trainer.world_size == 1):
                self._data.epoch.take_bookmarks()
            raise
        except BaseException:
            if self.resume.is_before_place():
                self._data.epoch.take_bookmarks()
            raise
        self._data.epoch.take_bookmarks(is_needed=False)

    def _run_trial(self, run: Any) -> Any:
        """The tuners run the fit loop early. The batch size finder takes all callbacks away meanwhile."""
        if not self._trainer.callbacks or self.session.needs.votes:
            return run()
        return self._run_loop(run, is_trial=True)

    def _run_loop(self, run: Any, is_trial: bool = False) -> Any:
        trainer = self._trainer
        session = self.session
        spec = loop_spec(trainer, is_trial)
        try:
            with session.loop(spec), ExitStack() as patches:
                patches.callback(session.emit, Event.LOGGING)
                if not session.needs.padding:
                    self._even_lengths.close()
                self._evaluation = Evaluation(trainer, session, patches, holds_signals=not is_trial)
                if spec.is_training and session.needs.steps:
                    Training(trainer, session, self._data, patches)
                if trainer.world_size > 1 and (session.needs.uneven_ranks or session.needs.same_calls):
                    _logs.watch_syncs(trainer, session, patches)
                    _logs.sync_for_the_progress_bar(trainer, session, patches)
                    self._host.decisions.watch(patches)
                return run()
        except BaseException as error:
            if type(error).__name__ != "_TunerExitException":
                self.close(error)  # before another callback's on_exception waits for the peers
            raise

    def on_event(self, event: str) -> None:
        trainer = self._trainer
        session = self.session
        if event == "fit_start":
            session.emit(Event.MODEL_READY)
        elif event == "after_backward":
            session.emit(Event.AFTER_BACKWARD)
        elif event == "batch_end":
            self._end_batch()
        elif event == "train_end":
            session.emit(Event.TRAINING_ENDED)
        elif event == "evaluation_start" and session.needs.votes:
            self._evaluation.started()
        elif event == "prediction_start" and session.needs.steps:
            self._evaluation.predicting()
        elif event == "train_start" and hasattr(trainer.strategy, "zero_stage_3") and session.shards:
            session.shards.compare_batch_sizes(getattr(trainer.train_dataloader, "batch_size", None))

    def _end_batch(self) -> None:
        trainer = self._trainer
        session = self.session
        session.emit(Event.BATCH_ENDED)
        if not session.needs.votes:
            return
        if trainer._logger_connector.should_update_logs:
            session.emit(Event.LOGGING)
        if trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate():
            session.emit(Event.WITHIN_STEP)
        else:
            session.emit(Event.BETWEEN_STEPS)

    def fail(self, error: BaseException) -> None:
        """From `on_exception`. Raising there ends Lightning's handling, so it is only for a peer's error."""
        try:
            self.close(error)
        except BaseException as shared:
            if shared.__cause__ is not error:
                self._after_abort.close()
                raise

    def close(self, error: BaseException | None = None) -> None:
        strategy, patch = self._trainer.strategy, self._after_abort.enter_context
        try:
            with self._patches:
                self.session.close(error)
        finally:
            if self.session.ranks.were_aborted:  # collectives now fail, and that must not hide the real error
                patch(replaced(strategy, "barrier", lambda *_, **__: None))  # the tuner's, on its way out
            if self.session.ranks.were_aborted or isinstance(
                error, NonFiniteError
            ):  # nor must a refusal to save
                patch(wrapped(self._trainer, "save_checkpoint", _try_to_save))
                patch(wrapped(strategy, "on_exception", self._last_hook))

    def _last_hook(self, on_exception: Any, error: BaseException) -> None:
        self._after_abort.close()
        on_exception(error)


def _try_to_save(save: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return save(path, *args, **kwargs)
    except CheckpointError as refusal:
        warn(f"{path} was not saved. {refusal}")
    except RuntimeError:
        warn(f"The ranks could not finish saving {path} together. It may be missing or incomplete.")
