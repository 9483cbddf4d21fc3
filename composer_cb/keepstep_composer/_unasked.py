"""The callback that `keepstep run` gives a Trainer whose script has not asked for one."""

from collections.abc import Sequence

from composer import Callback
from composer.utils import ensure_tuple

from keepstep._config import adds_to, requests_from_environment
from keepstep_composer._callbacks import KeepStep


def with_keepstep(callbacks: Callback | Sequence[Callback] | None) -> Sequence[Callback]:
    """Returns the callbacks for a new Trainer, and leaves the user's list as it is."""
    given: Sequence[Callback] = ensure_tuple(callbacks)
    ours = KeepStep()
    ours._requests = requests_from_environment(request.name for request in ours._requests)
    if not adds_to(given, ours._requests):
        return given
    return [*given, ours]
