"""Decides which batches of a resumed epoch are dropped. All of it is collective.

A resume loses no sample that the trainer alone would have trained on. Under a trainer that skips, keepstep
drops as many batches as it would. Under any other, they are dropped only from a loader that nobody else can
have placed, or whose data the user has declared to be the same. Comparing the batches can refuse a skip, and
never allows one.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from keepstep._data import loaders as about
from keepstep._data.aside import Aside
from keepstep._data.bookmark import Bookmark
from keepstep._data.catching_up import Rereading, Rest, Start, by_states, has_arrived
from keepstep._data.comparing import Comparison, can_compare
from keepstep._data.reading import Reading
from keepstep._report import say, with_argument

_REFETCHED = 3  # after a skip. A loader that looks ahead has made the last batch in the fetch before.
_MANY_BATCHES = 1000

_OTHER_BATCH = "the loader has given another batch than before at the same place"
_UNKNOWN = "the batches do not show whether the data is the same"
_ORDER_IS_LOST = f"the loader's state may lack its order, and {_OTHER_BATCH}. No batch is skipped"
DECLARING_THE_DATA = (
    "If its data is the same, and nothing of yours places it, cuts it short or skips in it, declare that "
    f"with {with_argument('exact_resume', 'same_data', 'True')}, or the same keyword of Guarded"
)
_NONE_SKIPPED = f"No batch is skipped: the loader is read from where it starts. {DECLARING_THE_DATA}"


class Placing:
    def __init__(
        self, saved: Bookmark, reading: Reading, aside: Aside, gather: Callable[[Any], list[Any]]
    ) -> None:
        self._saved = saved
        self._reading = reading
        self._aside = aside
        self._gather = gather

    def _on_all_ranks(self, flag: bool) -> bool:
        return all(self._gather(flag))

    def _with_verdict(self, batches: Iterator[Any]) -> Rest:
        if self._on_all_ranks(has_arrived(self._saved, self._reading)):
            return Rest(batches)
        return Rest(batches, problem=_OTHER_BATCH)

    def _tell_of_wait(self, if_stateful: str) -> None:
        if self._saved.done < _MANY_BATCHES:
            return
        advice = "A StatefulDataLoader would not."
        if all(map(about.has_state, self._reading.loaders)):
            advice = if_stateful
        say(f"ExactResume: loading {self._saved.done} batches again. {advice}")

    def _reread(self, start: Start) -> Iterator[Any]:
        self._tell_of_wait("The loader's state may lack the order of its sampler.")
        return Rereading(self._saved, self._reading, start).drop_the_done()

    def by_count(self, start: Start, skipping: Callable[[int], Iterator[Any]] | None = None) -> Rest:
        """Drops the batches that are done without comparing them.

        `skipping(n)` leaves out the first batches without loading them, which is exact unless workers draw
        random numbers. A stream has to load them in any case.
        """
        reading = self._reading
        if all(map(about.is_stateful, reading.loaders)):
            return self._by_states(start) or self._with_verdict(self._reread(start))
        is_fast = skipping and not any(map(about.is_stream, reading.loaders))
        skipped = self._saved.done - _REFETCHED
        if self._on_all_ranks(bool(is_fast) and skipped > 0):
            assert skipping is not None
            batches = Rereading(self._saved, reading, lambda: skipping(skipped), skipped).drop_the_done()
            rest = self._with_verdict(batches)
            # A second pass over any other loader could drop further samples.
            if not (rest.problem and all(map(about.can_be_read_again, reading.loaders))):
                return rest
        return self._with_verdict(self._reread(start))

    def _by_states(self, start: Start) -> Rest | None:
        """None if the state of some rank's loader may lack the order."""
        if self._saved.loader_states:
            placed = by_states(self._saved, self._reading, start)
        else:
            placed = Rest(self._reread(start))
        if not self._on_all_ranks(placed is not None):
            for loader in filter(about.state_may_lack_order, self._reading.loaders):
                about.start_over(loader)
            return None
        assert placed is not None
        return self._with_verdict(placed.batches)._replace(taken=placed.taken)

    def as_declared(self, start: Start) -> Rest:
        """For data that is declared the same, under a trainer that would read it from where it starts."""
        if not all(map(about.is_stateful, self._reading.loaders)):
            return self.by_count(start)
        if rest := self._by_states(start):
            return rest
        rest = self._with_verdict(self._reread(start))
        if not rest.problem:
            return rest
        return self._alone(start, _ORDER_IS_LOST)

    def if_it_is_the_same_epoch(self, start: Start) -> Rest:
        """For a trainer that would read the loaders from where they start."""
        saved = self._saved
        reading = self._reading
        reasons = [about.why_placeable(loader) for loader in reading.loaders if saved.done]
        if reason := next(filter(None, chain(*self._gather(reasons))), ""):
            return self._alone(start, f"your code may have placed the loader: {reason}. {_NONE_SKIPPED}")
        if not self._on_all_ranks(can_compare(saved)):
            return self._alone(start, f"{_UNKNOWN}. {_NONE_SKIPPED}")
        comparison = Comparison(saved, reading, start)
        if not self._on_all_ranks(comparison.opens_alike()):
            return self._give_back(start, comparison)
        self._tell_of_wait(f"The loader could get its saved state at once. {DECLARING_THE_DATA}.")
        if not self._on_all_ranks(comparison.goes_on_alike()):
            return self._give_back(start, comparison)
        return Rest(comparison.rereading.batches)

    def _alone(self, start: Start, problem: str) -> Rest:
        """Opens the loaders as the trainer alone would."""
        return Rest(self._reading.open_aside(start, self._aside), [], problem)

    def _give_back(self, start: Start, comparison: Comparison) -> Rest:
        """The trainer gets the batches that were compared, since a dataset may not give them twice."""
        # The saved order begins with the samples that are done. Without keepstep it is drawn anew.
        is_shuffled = any(map(about.draws_its_order, self._reading.loaders))
        problem = f"{_OTHER_BATCH}. {_NONE_SKIPPED}"
        if not self._on_all_ranks(comparison.holds_all and not is_shuffled):
            return self._alone(start, problem)
        self._reading.rewind()
        return Rest(comparison.rereading.batches, comparison.held, problem)
