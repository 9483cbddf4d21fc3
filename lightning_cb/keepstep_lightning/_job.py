"""One call of fit, validate, test or predict: its session, and the places where Lightning enters it.

Lightning goes through a job in this order:

    Callback.setup                    The Job is made, with its session.
    strategy.barrier("post_setup")    The ranks connect. From here on, one rank's error reaches all.
    strategy.setup                    The strategy wraps the model.
    trainer._run_stage                The loop runs inside `Session.loop`, with its batches wrapped.
    Callback.teardown                 The Job closes. After an error, `on_exception` comes instead.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from keepstep import NonFiniteError
from keepstep._patching import wrapped
from keepstep._session import Event, LoopSpec, Session
from keepstep_lightning import _checkpoints, _modes, _shards, _syncs
from keepstep_lightning._after_failure import AfterFailure
from keepstep_lightning._data import TrainingData, even_out_lengths
from keepstep_lightning._evaluation import Evaluation
from keepstep_lightning._host import LightningHost, loop_spec
from keepstep_lightning._manual import ManualTraining
from keepstep_lightning._resume import Resume
from keepstep_lightning._training import Training
from keepstep_lightning._upstream import callbacks_of

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class Job:
    """It wraps only as much of the trainer as the session `needs`, and `close` removes all of that."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._host = LightningHost(trainer)
        self._patches = ExitStack()
        # These end early if the ranks turn out not to be padded.
        self._length_patches = ExitStack()
        self._after_failure = AfterFailure(trainer)
        self._resume: Resume | None = None
        # Each loop makes its own.
        self._evaluation: Evaluation | None = None
        self._session = Session(self._host, callbacks_of(trainer))
        with ExitStack() as undo:
            undo.callback(self.close)
            self._data = TrainingData(trainer, self._session)
            self._install()
            undo.pop_all()

    def _install(self) -> None:
        """Where two wrappers share a method, the later one is the outer."""
        trainer = self._trainer
        session = self._session
        patches = self._patches
        patches.enter_context(wrapped(trainer.strategy, "training_step", self._announce_forward))
        patches.enter_context(wrapped(trainer.strategy, "setup", self._set_up_strategy))
        if session.shards:
            _shards.take_over_loading(trainer, session.shards, patches)
        if session.needs.position and trainer.state.fn == "fit":
            self._resume = Resume(trainer, self._data, patches)
            patches.enter_context(wrapped(trainer.fit_loop, "run", self._run_and_keep_place))
        if session.needs.start_hooks:
            _modes.watch_start_hooks(trainer, session, patches)
        if session.needs.loops:
            patches.enter_context(wrapped(trainer.strategy, "save_checkpoint", self._save_and_note_path))
            patches.enter_context(wrapped(trainer.strategy, "barrier", self._connect_after_setup))
            patches.enter_context(wrapped(trainer, "_run_stage", self._run_loop))
            patches.enter_context(wrapped(trainer.fit_loop, "run", self._run_trial))
        if session.needs.padding:
            patches.enter_context(self._length_patches)
            even_out_lengths(trainer, session, self._length_patches)

    # The callback's hooks

    def on_fit_start(self) -> None:
        self._session.emit(Event.MODEL_READY)

    def on_train_start(self) -> None:
        loader = self._session.shards
        if loader and _shards.is_deepspeed_strategy(self._trainer.strategy):
            loader.compare_batch_sizes(getattr(self._trainer.train_dataloader, "batch_size", None))

    def on_after_backward(self) -> None:
        self._session.emit(Event.AFTER_BACKWARD)

    def on_train_batch_end(self) -> None:
        trainer = self._trainer
        session = self._session
        session.emit(Event.BATCH_ENDED)
        if not session.needs.votes:
            return
        if trainer._logger_connector.should_update_logs:
            session.emit(Event.LOGGING)
        if trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate():
            session.emit(Event.WITHIN_STEP)
        else:
            session.emit(Event.BETWEEN_STEPS)

    def on_train_end(self) -> None:
        self._session.emit(Event.TRAINING_ENDED)

    def on_evaluation_start(self) -> None:
        if self._evaluation and self._session.needs.votes:
            self._evaluation.begin()

    def on_predict_start(self) -> None:
        if self._evaluation and self._session.needs.steps:
            self._evaluation.begin_prediction()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        _checkpoints.save(self._trainer, self._session, checkpoint, keeps_position=self._resume is not None)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        _checkpoints.load(self._session, checkpoint)

    # The wrappers of the strategy, for moments at which Lightning calls no hook

    def _announce_forward(self, step: Callable[..., object], *args: object, **kwargs: object) -> object:
        """A callback's `on_train_batch_start` is too early, because the module's own comes after it."""
        self._session.emit(Event.BEFORE_FORWARD)
        return step(*args, **kwargs)

    def _set_up_strategy(self, setup: Callable[["Trainer"], None], trainer: "Trainer") -> None:
        setup(trainer)
        self._session.emit(Event.ENGINE_READY)

    def _save_and_note_path(
        self, save: Callable[..., None], checkpoint: object, filepath: object, *args: object, **kwargs: object
    ) -> None:
        """An error may tell the user which checkpoint to resume from."""
        save(checkpoint, filepath, *args, **kwargs)
        self._host.last_saved_path = str(filepath)

    def _connect_after_setup(self, barrier: Callable[..., None], *args: object, **kwargs: object) -> None:
        barrier(*args, **kwargs)
        if args == ("post_setup",):
            # Every rank that has keepstep has announced it by now, so there is no need to wait long.
            self._session.ranks.connect(patience=2)

    # The wrappers of the loops

    def _run_loop(self, run: Callable[[], object], is_trial: bool = False) -> object:
        spec = loop_spec(self._trainer, is_trial)
        try:
            with self._session.loop(spec), ExitStack() as patches:
                # The last counts must reach the loggers, also if the loop fails.
                patches.callback(self._session.emit, Event.LOGGING)
                self._install_for_loop(spec, patches)
                return run()
        except BaseException as error:
            # A tuner ends its search with this exception, after which Lightning calls `teardown`.
            if type(error).__name__ != "_TunerExitException":
                # The peers must hear of the error before another callback's `on_exception` waits for them.
                self.close(error)
            raise

    def _install_for_loop(self, spec: LoopSpec, patches: ExitStack) -> None:
        """Only inside the loop is it known which guards can run, and so what they need. Collective."""
        trainer = self._trainer
        session = self._session
        if not session.needs.padding:
            self._length_patches.close()
        self._evaluation = Evaluation(trainer, session, holds_signals=not spec.is_trial)
        self._evaluation.install(patches)
        if spec.is_training and session.needs.steps:
            if trainer.lightning_module.automatic_optimization:
                Training(trainer, session).install(self._data, patches)
            else:
                ManualTraining(trainer, session).install(self._data, patches)
        if trainer.world_size > 1 and (session.needs.uneven_ranks or session.needs.same_calls):
            _syncs.watch_syncs(trainer, session, patches)
            _syncs.sync_for_the_progress_bar(trainer, session, patches)
            self._host.loop_branches.watch(patches)

    def _run_trial(self, run: Callable[[], object]) -> object:
        """Wraps `fit_loop.run`, which the tuners call from `on_fit_start`, outside `_run_stage`."""
        is_inside_a_loop = self._session.needs.votes
        # The batch size finder takes all callbacks away, and must meet its failures as they are.
        is_finding_batch_size = not callbacks_of(self._trainer)
        if is_inside_a_loop or is_finding_batch_size:
            return run()
        return self._run_loop(run, is_trial=True)

    def _run_and_keep_place(self, run: Callable[[], None]) -> None:
        """Takes the bookmarks when the fit loop ends, since a later save cannot count on the peers."""
        assert self._resume is not None
        trainer = self._trainer
        try:
            run()
        except SystemExit:
            # Of all exceptions, only a signal that was held stops all ranks at the same point.
            if trainer.received_sigterm and (self._session.needs.votes or trainer.world_size == 1):
                self._data.epoch.take_bookmarks()
            raise
        except BaseException:
            if self._resume.is_before_place():
                self._data.epoch.take_bookmarks()
            raise
        self._data.epoch.take_bookmarks(is_needed=False)

    # The end

    def fail(self, error: BaseException) -> None:
        """Closes the job from `on_exception`.

        To raise there cuts short Lightning's handling of the error. So it raises only a peer's error, which
        is the cause of this rank's, and not this rank's own in the form that all ranks share.
        """
        try:
            self.close(error)
        except BaseException as shared:
            if shared.__cause__ is not error:
                self._after_failure.close()
                raise

    def close(self, error: BaseException | None = None) -> None:
        """An error is told to all ranks, and raised as they share it. A second call does no harm."""
        try:
            with self._patches:
                self._session.close(error)
        finally:
            were_aborted = self._session.ranks.were_aborted
            if were_aborted:
                self._after_failure.skip_barriers()
            # After an abort a save's collectives fail, and weights that are not finite are refused.
            if were_aborted or isinstance(error, NonFiniteError):
                self._after_failure.tolerate_failed_saves()
