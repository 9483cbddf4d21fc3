"""Decides which batches of a resumed epoch are dropped. All of it is collective.

A resume loses no sample that the trainer alone would have trained on. Under a trainer that skips, keepstep
drops as many batches as it would. Under any other, they are dropped only from a loader that nobody else can
have placed, or whose data the user has declared to be the same. Comparing the batches can refuse a skip, and
never allows one.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keepstep._guards.exact_resume import loaders as about
from keepstep._guards.exact_resume.bookmark import Bookmark
from keepstep._guards.exact_resume.catching_up import Rereading, Start, by_states, has_arrived, restore_random
from keepstep._guards.exact_resume.comparing import Comparison, can_compare
from keepstep._guards.exact_resume.reading import Reading
from keepstep._guards.exact_resume.stored_batches import restored
from keepstep._report import say, with_argument

_REFETCHED = 3  # after a skip. A loader that looks ahead has made the last batch in the fetch before.
_MANY_BATCHES = 1000

_OTHER_BATCH = "the loader has given another batch than before at the same place"
_UNKNOWN = "the batches do not show whether the data is the same"
_MAY_BE_PLACED = (
    "your code may have placed the loader: it is a stream, has a stateful sampler, or has an __iter__ or a "
    "sampler of your own"
)
_NONE_SKIPPED = (
    "No batch is skipped: the loader is read from where it starts. If it gives the whole of the saved epoch "
    f"again, from the first sample on, declare that with {with_argument('exact_resume', 'same_data', 'True')}"
)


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

    def _with_verdict(self, batches: Iterator[Any]) -> Rest:
        if self._on_all_ranks(has_arrived(self._saved, self._reading)):
            return Rest(batches)
        return Rest(batches, problem=_OTHER_BATCH)

    def _tell_of_wait(self) -> None:
        if self._saved.done >= _MANY_BATCHES:
            say(f"ExactResume: loading {self._saved.done} batches again. A StatefulDataLoader would not.")

    def by_count(self, start: Start, skipping: Callable[[int], Iterator[Any]] | None = None) -> Rest:
        """For stateful loaders, for a trainer that skips by itself, and for data that is declared the same.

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
            rest = self._with_verdict(by_states(saved, reading, start))
            return rest._replace(taken=restored(list(saved.ahead)))
        self._tell_of_wait()
        return self._with_verdict(Rereading(saved, reading, start).drop_the_done())

    def if_it_is_the_same_epoch(self, start: Start) -> Rest:
        """For a trainer that would read the loaders from where they start."""
        saved = self._saved
        reading = self._reading
        if not self._on_all_ranks(not saved.done or all(map(about.gives_whole_epochs, reading.loaders))):
            return self._anew(start, _MAY_BE_PLACED)
        if not self._on_all_ranks(can_compare(saved)):
            return self._anew(start, _UNKNOWN)
        comparison = Comparison(saved, reading, start)
        if not self._on_all_ranks(comparison.opens_alike()):
            return self._give_back(start, comparison)
        self._tell_of_wait()
        if not self._on_all_ranks(comparison.goes_on_alike()):
            return self._give_back(start, comparison)
        return Rest(comparison.rereading.batches)

    def _anew(self, start: Start, cause: str) -> Rest:
        """Opens the loaders as the trainer alone would."""
        saved = self._saved
        random = saved.random
        if saved.looks_ahead:
            # Opening makes a batch. It must not be made from the numbers that the next one will get.
            random = saved.before_fetch.get(saved.done, random)
        restore_random(random, self._reading.device)
        self._reading.begin()
        return Rest(start(), [], f"{cause}. {_NONE_SKIPPED}")

    def _give_back(self, start: Start, comparison: Comparison) -> Rest:
        """The trainer gets the batches that were compared, since a dataset may not give them twice."""
        # The saved order begins with the samples that are done. Without keepstep it is drawn anew.
        is_shuffled = any(map(about.draws_its_order, self._reading.loaders))
        if not self._on_all_ranks(comparison.holds_all and not is_shuffled):
            return self._anew(start, _OTHER_BATCH)
        self._reading.rewind()
        return Rest(comparison.rereading.batches, comparison.held, f"{_OTHER_BATCH}. {_NONE_SKIPPED}")
