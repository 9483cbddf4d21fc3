"""Decides which batches of a resumed epoch are dropped. All of it is collective.

A resume loses no sample that the trainer alone would have trained on. Under a trainer that skips, keepstep
drops as many batches as it would. Under any other, a batch is dropped only once the loader has shown that
it gives the saved epoch again, from its start: nobody has placed it, and the data is the same.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keepstep._errors import CheckpointError
from keepstep._guards.exact_resume import loaders as about
from keepstep._guards.exact_resume.bookmark import Bookmark
from keepstep._guards.exact_resume.catching_up import Rereading, Start, by_states, has_arrived, restore_random
from keepstep._guards.exact_resume.reading import Reading
from keepstep._guards.exact_resume.stored_batches import restored
from keepstep._report import say

_REFETCHED = 3  # after a skip. A loader that looks ahead has made the last batch in the fetch before.
_HELD = 8  # batches, at most, wait in memory until it is known whether they are dropped
_MANY_BATCHES = 1000

_OTHER_BATCH = "the loader has given another batch than before at the same place"
_ALIKE = "the epoch's first batches do not show whether the loader starts where it did before"
_NONE_SKIPPED = "No batch is skipped: the loader is read from where it starts"


class Rest(NamedTuple):
    """The rest of a resumed epoch."""

    batches: Iterator[Any]
    taken: Sequence[Any] = ()  # batches that the loaders have given already, which come before the others
    problem: str = ""


class Placing:
    def __init__(self, saved: Bookmark, reading: Reading, on_all_ranks: Callable[[bool], bool]) -> None:
        self._saved = saved
        self._reading = reading
        self._on_all_ranks = on_all_ranks

    def _has_arrived(self) -> bool:
        return self._on_all_ranks(has_arrived(self._saved, self._reading))

    def _with_verdict(self, batches: Iterator[Any]) -> Rest:
        if self._has_arrived():
            return Rest(batches)
        return Rest(batches, problem=_OTHER_BATCH)

    def _load_again(self, rereading: Rereading) -> Iterator[Any]:
        if self._saved.done >= _MANY_BATCHES:
            say(f"ExactResume: loading {self._saved.done} batches again. A StatefulDataLoader would not.")
        return rereading.drop_the_done()

    def as_the_trainer_would(self, start: Start, skipping: Callable[[int], Iterator[Any]] | None) -> Rest:
        """For stateful loaders, and for a trainer that skips by itself.

        `skipping(n)` leaves out the first batches without loading them, which is exact unless workers draw
        random numbers. A stream has to load them in any case.
        """
        saved = self._saved
        reading = self._reading
        is_fast = skipping and not (saved.loader_states or any(map(about.is_stream, reading.loaders)))
        skipped = saved.done - _REFETCHED
        if self._on_all_ranks(bool(is_fast) and skipped > 0):
            assert skipping is not None
            batches = Rereading(saved, reading, lambda: skipping(skipped), skipped).drop_the_done()
            rest = self._with_verdict(batches)
            # A second pass over any other loader could drop further samples.
            if not (rest.problem and all(map(about.can_be_read_again, reading.loaders))):
                return rest
        if saved.loader_states:
            return self._with_verdict(by_states(saved, reading, start))
        return self._with_verdict(self._load_again(Rereading(saved, reading, start)))

    def if_it_is_the_same_epoch(self, start: Start) -> Rest:
        """For a trainer that would read the loaders from where they start."""
        saved = self._saved
        reading = self._reading
        if all(map(about.is_stateful, reading.loaders)):
            return self.as_the_trainer_would(start, None)._replace(taken=restored(list(saved.ahead)))
        is_indexed = self._on_all_ranks(all(map(about.can_be_read_again, reading.loaders)))
        rereading = Rereading(saved, reading, start)
        held = list(rereading.fetch_until(min(saved.done, _HELD)))
        opening = reading.opening()
        is_same = len(held) == min(saved.done, _HELD) and opening[: len(saved.opening)] == list(saved.opening)
        if saved.done <= _HELD:
            is_same &= has_arrived(saved, reading)
        if not self._on_all_ranks(is_same):
            return self._left_alone(start, rereading, held, is_indexed, _OTHER_BATCH)
        are_distinct = is_indexed or len(opening) < 2 or opening[0] != opening[1]
        if not self._on_all_ranks(are_distinct and None not in opening):
            return self._left_alone(start, rereading, held, is_indexed, _ALIKE)

        held.clear()
        batches = self._load_again(rereading)
        if self._has_arrived():
            return Rest(batches)

        # The data has changed further on. What was dropped has to come back.
        rereading = Rereading(saved, reading, start)
        held = list(rereading.fetch_until(len(opening)))
        if not self._on_all_ranks(is_indexed or reading.opening() == opening):
            raise CheckpointError(
                "ExactResume cannot find the checkpoint's place in the data. The loader began with the saved "
                f"epoch's batches, did not give the saved batch {saved.done}, and does not start over when "
                "it is opened again. Resume with the saved data, or pass exact_resume=False."
            )
        return self._left_alone(start, rereading, held, is_indexed, _OTHER_BATCH)

    def _left_alone(
        self, start: Start, rereading: Rereading, held: list[Any], is_indexed: bool, cause: str
    ) -> Rest:
        problem = f"{cause}. {_NONE_SKIPPED}"
        if is_indexed:
            # It is shuffled anew, as without keepstep. The saved order begins with the samples that are done.
            restore_random(self._saved.random, self._reading.device)
            self._reading.begin()
            return Rest(start(), [], problem)
        self._reading.rewind()
        return Rest(rereading.batches, held, problem)
