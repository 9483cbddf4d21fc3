"""Writes keepstep's file into each checkpoint's folder, and reads it on a resume.

The file lies beside the Trainer's own, so a checkpoint loads with keepstep and without.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from keepstep._patching import replaced, wrapped
from keepstep._session import Event, Session, shards, warn
from keepstep_transformers._data import TrainingData
from keepstep_transformers._host import TrainerHost
from keepstep_transformers._position import Position
from keepstep_transformers._resume import Resume
from keepstep_transformers._shards import loading_shards
from keepstep_transformers._upstream import Epochs, jit_checkpoint_module

FILE = "keepstep.pt"
# The file holds a dict, with the session's state and the number of samples seen under these keys.
_SESSION = "keepstep"
_POSITION = "position"


class Checkpoints:
    """Saves and resumes for one training job."""

    def __init__(
        self, host: TrainerHost, session: Session, data: TrainingData, resumed: str | None, patches: ExitStack
    ) -> None:
        """`resumed` is the folder of the checkpoint that the job goes on from, if there is one."""
        trainer = host.trainer
        self._host = host
        self._session = session
        self._position: Position | None = None
        loader = session.shards
        self._stamps_shards = loader is not None

        saved: dict[str, object] = {}
        if resumed:
            host.checkpoint = str(resumed)
            saved = _read(Path(resumed, FILE))
            session.load_state_dict(saved.get(_SESSION, {}))
        epochs = Epochs(trainer, patches)
        if loader is not None:
            self._position = Position(trainer, epochs, resumed, saved.get(_POSITION), patches)
        # It must come after Position, whose skip of samples thus takes precedence over its skip of batches.
        if session.needs.position:
            Resume(trainer, epochs, data, patches)
        patches.enter_context(wrapped(trainer, "_save_checkpoint", self._save))
        if loader is not None and resumed:
            patches.enter_context(loading_shards(trainer, loader))

    def _save(
        self, save: Callable[..., None], model: nn.Module, trial: object, *args: object, **kwargs: object
    ) -> None:
        trainer = self._host.trainer
        self._host.is_about_to_save = True
        self._session.emit(Event.BEFORE_SAVING)
        # A bookmark can hold rows of the data, which do not belong with a model that is saved for others.
        entry = self._session.state_dict(with_position=not trainer.args.save_only_model)
        self._host.is_about_to_save = False
        with ExitStack() as patches:
            if self._stamps_shards and trainer.is_deepspeed_enabled:
                patches.enter_context(shards.stamping_zero(trainer.model_wrapped))
            save(model, trial, *args, **kwargs)

        contents: dict[str, object] = {}
        if entry:
            contents[_SESSION] = entry
        if self._position is not None:
            contents[_POSITION] = self._position.saved()
        folder = Path(trainer._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
        self._host.checkpoint = str(folder)
        # A subclass may have saved elsewhere, or not at all.
        if contents and trainer.args.should_save and folder.is_dir():
            _write(contents, folder)


def _write(contents: dict[str, object], folder: Path) -> None:
    """The file is renamed into place, so that a job which is killed leaves no half of it."""
    unfinished = folder / f"{FILE}.partial"
    torch.save(contents, unfinished)
    os.replace(unfinished, folder / FILE)


def _read(path: Path) -> dict[str, object]:
    """A missing or damaged file must not cost the user the weights, so it counts as empty."""
    try:
        if not path.exists():
            return {}
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:
        warn(f"{path} is damaged ({type(error).__name__}). Resuming without it.")
        return {}


class _TimerWithoutDelay:
    def __init__(self, interval: float, function: Callable[[], None]) -> None:
        self.start = function


def saving_at_once_on_signal() -> AbstractContextManager[None]:
    """Has `enable_jit_checkpoint` ask for its save as soon as it gets SIGTERM.

    The session delivers the signal between the same two steps on all ranks. The handler would then wait for
    a timer, which ends at another hook on each rank, and the ranks would not save together.
    """
    module = jit_checkpoint_module()
    if module is None:
        return nullcontext()
    return replaced(module, "threading", SimpleNamespace(Timer=_TimerWithoutDelay))
