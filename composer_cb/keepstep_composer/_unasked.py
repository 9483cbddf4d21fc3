"""The callback that `keepstep run` gives a Trainer whose script has not asked for one."""

from collections.abc import Sequence

from composer import Callback
from composer.utils import ensure_tuple

from keepstep._config import adds_to, requests_from_environment
from keepstep_composer._callbacks import KeepStep


class UnaskedKeepStep(KeepStep):
    """It asks for those of Composer's guards that the environment chooses."""

    def __init__(self) -> None:
        super().__init__()
        self._requests = requests_from_environment(request.name for request in self._requests)

    def is_needed_beside(self, callbacks: Sequence[Callback]) -> bool:
        return adds_to(callbacks, self._requests)


def with_keepstep(callbacks: Callback | Sequence[Callback] | None) -> Sequence[Callback]:
    """Returns the callbacks for a new Trainer, and leaves the user's list as it is."""
    given: Sequence[Callback] = ensure_tuple(callbacks)
    ours = UnaskedKeepStep()
    if not ours.is_needed_beside(given):
        return given
    return [*given, ours]
