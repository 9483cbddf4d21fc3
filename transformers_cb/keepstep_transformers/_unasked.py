"""The callback that `keepstep run` gives a Trainer whose script has not asked for one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from keepstep import ConfigurationError
from keepstep._config import Request, adds_to, requests_from_environment
from keepstep._session import warn
from keepstep_transformers._callbacks import KeepStep

if TYPE_CHECKING:
    from transformers import TrainerControl, TrainerState, TrainingArguments


class UnaskedKeepStep(KeepStep):
    """It lets a job that it cannot guard go on, since that job has run without keepstep."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests

    def on_train_begin(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        try:
            super().on_train_begin(args, state, control, **kwargs)
        except ConfigurationError:
            warn("No guard is on for this run, which has not been started by trainer.train().")


def with_keepstep(callbacks: Sequence[object] | None) -> Sequence[object] | None:
    """Returns the callbacks for a new Trainer, and leaves the user's list as it is."""
    requests = requests_from_environment()
    if not adds_to(callbacks or (), requests):
        return callbacks
    return [*(callbacks or ()), UnaskedKeepStep(requests)]
