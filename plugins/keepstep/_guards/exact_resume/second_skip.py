"""Notices a plain loop that passes over the batches that are done, when a resume has skipped them already."""

from collections.abc import Callable, Iterator
from typing import Any

from keepstep._errors import ConfigurationError
from keepstep._report import warn


class SecondSkip:
    """Leaves alone a loop that has passed over batches before, as one that filters or collects them does."""

    def __init__(self, step_count: Callable[[], int]) -> None:
        self.trains_on_each = True  # whether each batch so far was trained on before the next was fetched
        self._step_count = step_count
        self._fetched_at: int | None = None  # the step count, if the loop has a batch
        self._skipped = 0  # by the resume. It is 0 again once a batch is trained on.
        self._passed_over = 0

    def following(self, batches: Iterator[Any], skipped: int = 0) -> Iterator[Any]:
        self._fetched_at = None
        self._skipped = 0
        if self.trains_on_each:
            self._skipped = skipped
        self._passed_over = 0
        return map(self._fetch, iter(lambda: batches, None))

    def _fetch(self, batches: Iterator[Any]) -> Any:
        if self._fetched_at == self._step_count():
            self.trains_on_each = False
            self._passed_over += 1
        elif self._fetched_at is not None:
            self._skipped = 0
        if self._passed_over == self._skipped:
            self._refuse()
        self._fetched_at = None
        try:
            batch = next(batches)
        except StopIteration:
            self._refuse()
            raise
        self._fetched_at = self._step_count()
        return batch

    def _refuse(self) -> None:
        skipped = self._skipped
        if not (skipped and self._passed_over):
            return
        self._skipped = 0
        message = (
            f"The loop has passed over {self._passed_over} of the resumed epoch's batches without a call of "
            f"backward, although batches() had already left out the {skipped} that were done. If the loop "
            "skips those itself, remove that skip, or iterate over the loader without batches()."
        )
        # One batch alone may be the first that a filter has ever rejected, such as a short last one.
        if self._passed_over == 1:
            warn(message)
            return
        raise ConfigurationError(message)
