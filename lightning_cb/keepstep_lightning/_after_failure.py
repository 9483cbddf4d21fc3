"""Keeps what Lightning does on its way out of a failed job from hiding the job's error.

Lightning calls each callback's `on_exception` and then the strategy's. A callback may try to save there, and
an error from that save would take the place of the one that the user needs to see.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from keepstep import CheckpointError
from keepstep._patching import replaced, wrapped
from keepstep._session import warn

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class AfterFailure:
    """Holds the patches that outlast the session, until the strategy's `on_exception`."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._patches = ExitStack()

    def skip_barriers(self) -> None:
        """A tuner restores its checkpoint on the way out, with barriers that would fail after an abort."""
        self._patches.enter_context(replaced(self._trainer.strategy, "barrier", _no_barrier))

    def tolerate_failed_saves(self) -> None:
        self._patches.enter_context(wrapped(self._trainer, "save_checkpoint", _try_to_save))
        self._patches.enter_context(wrapped(self._trainer.strategy, "on_exception", self._close_first))

    def close(self) -> None:
        self._patches.close()

    def _close_first(self, on_exception: Callable[[BaseException], None], exception: BaseException) -> None:
        self.close()
        on_exception(exception)


def _no_barrier(*args: object, **kwargs: object) -> None:
    pass


def _try_to_save(save: Callable[..., None], filepath: object, *args: object, **kwargs: object) -> None:
    try:
        save(filepath, *args, **kwargs)
    except CheckpointError as refusal:
        warn(f"{filepath} was not saved. {refusal}")
    except RuntimeError:
        warn(f"The ranks could not finish saving {filepath} together. It may be missing or incomplete.")
