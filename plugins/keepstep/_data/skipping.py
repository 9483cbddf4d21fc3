"""Decides which batches of a resumed epoch are dropped. All of it is collective.

A resume loses no sample that the trainer alone would have trained on. Under a trainer that skips, keepstep
drops as many batches as it would. Under any other, they are dropped only from a loader that nobody else can
have placed, or whose data the user has declared to be the same. Comparing the batches can refuse a skip, and
never allows one.
"""

from collections.abc import Callable, Iterator
from functools import partial

from keepstep._data import stateful_order
from keepstep._data.bookmark import Bookmark
from keepstep._data.catching_up import Refetcher, RestOfEpoch, by_states, has_arrived
from keepstep._data.comparing import Comparison, can_compare
from keepstep._data.loaders import (
    are_stateful,
    can_be_read_again,
    draws_its_order,
    have_states,
    is_stream,
    why_placeable,
)
from keepstep._data.ranks import Ranks
from keepstep._data.recorder import Recorder
from keepstep._data.unrestored_random import UnrestoredRandom
from keepstep._report import say, with_argument

# So many batches are loaded after a fast skip. A loader that looks ahead makes a batch in the fetch before.
_REFETCHED = 3
# From so many batches on, the user is told why the resume takes long.
_MANY_BATCHES = 1000

_OTHER_BATCH = "the loader has given another batch than before at the same place"
_UNKNOWN = "the batches do not show whether the data is the same"
_ORDER_IS_LOST = f"the loader's state may lack its order, and {_OTHER_BATCH}. No batch is skipped"
DECLARING_THE_DATA = (
    "If its data is the same, and nothing of yours places it, cuts it short or skips in it, declare that "
    f"with {with_argument('exact_resume', 'same_data', 'True')}, or the same keyword of Guarded"
)
_NONE_SKIPPED = f"No batch is skipped: the loader is read from where it starts. {DECLARING_THE_DATA}"


class Skipper:
    """Opens a resumed epoch in one of three ways: `by_count`, `as_declared` or `if_batches_are_the_same`."""

    def __init__(
        self, saved: Bookmark, recorder: Recorder, unrestored: UnrestoredRandom, ranks: Ranks
    ) -> None:
        self._saved = saved
        self._recorder = recorder
        self._loaders = recorder.loaders
        self._open_loaders = recorder.source.open_loaders
        self._unrestored = unrestored
        self._ranks = ranks

    def by_count(self) -> RestOfEpoch:
        """Drops the batches that are done without comparing them, because the trainer would drop them too."""
        rest = None
        if are_stateful(self._loaders):
            rest = self._by_states()
        elif self._recorder.source.open_after is not None:
            rest = self._without_loading(self._recorder.source.open_after)
        if rest is None:
            return self._checked(self._load_and_drop())
        return rest

    def as_declared(self) -> RestOfEpoch:
        """Drops the batches that are done, because the user has declared the data to be the same."""
        if not are_stateful(self._loaders):
            return self.by_count()
        rest = self._by_states()
        if rest is not None:
            return rest
        rest = self._checked(self._load_and_drop())
        if rest.problem:
            return self._skip_nothing(_ORDER_IS_LOST)
        return rest

    def if_batches_are_the_same(self) -> RestOfEpoch:
        """Drops the batches that are done if nobody can have placed the loaders, and the digests agree."""
        reason = self._ranks.first_problem(self._why_placeable())
        if reason:
            return self._skip_nothing(f"your code may have placed the loader: {reason}. {_NONE_SKIPPED}")
        if not self._ranks.all(can_compare(self._saved)):
            return self._skip_nothing(f"{_UNKNOWN}. {_NONE_SKIPPED}")
        comparison = Comparison(self._saved, self._recorder)
        if not self._ranks.all(comparison.opens_alike()):
            return self._give_back(comparison)
        self._tell_of_wait(f"The loader could get its saved state at once. {DECLARING_THE_DATA}.")
        if not self._ranks.all(comparison.goes_on_alike()):
            return self._give_back(comparison)
        return RestOfEpoch(comparison.refetcher.batches)

    def _why_placeable(self) -> str:
        if self._saved.done == 0:
            return ""
        for loader in self._loaders:
            if reason := why_placeable(loader):
                return reason
        return ""

    def _by_states(self) -> RestOfEpoch | None:
        """None if the state of some rank's loader may lack the order."""
        if self._saved.loader_states is None:
            rest: RestOfEpoch | None = RestOfEpoch(self._load_and_drop())
        else:
            rest = by_states(self._saved, self._recorder)
        if not self._ranks.all(rest is not None):
            for loader in self._loaders:
                if stateful_order.state_may_lack_order(loader):
                    stateful_order.start_over(loader)
            return None
        assert rest is not None
        return self._checked(rest.batches)._replace(taken=rest.taken)

    def _without_loading(self, open_after: Callable[[int], Iterator[object]]) -> RestOfEpoch | None:
        """Tries the trainer's fast skip, which is exact unless workers draw random numbers."""
        skipped = self._saved.done - _REFETCHED
        # A stream has to load its batches in any case.
        saves_time = skipped > 0 and not any(is_stream(loader) for loader in self._loaders)
        if not self._ranks.all(saves_time):
            return None
        refetcher = Refetcher(self._saved, self._recorder, partial(open_after, skipped), skipped)
        rest = self._checked(refetcher.drop_done_batches())
        # Opening any other loader a second time could drop further samples.
        if rest.problem and all(can_be_read_again(loader) for loader in self._loaders):
            return None
        return rest

    def _load_and_drop(self) -> Iterator[object]:
        self._tell_of_wait("The loader's state may lack the order of its sampler.")
        return Refetcher(self._saved, self._recorder, self._open_loaders).drop_done_batches()

    def _checked(self, batches: Iterator[object]) -> RestOfEpoch:
        if self._ranks.all(has_arrived(self._saved, self._recorder)):
            return RestOfEpoch(batches)
        return RestOfEpoch(batches, problem=_OTHER_BATCH)

    def _tell_of_wait(self, advice_if_stateful: str) -> None:
        if self._saved.done < _MANY_BATCHES:
            return
        advice = "A StatefulDataLoader would not."
        if have_states(self._loaders):
            advice = advice_if_stateful
        say(f"ExactResume: loading {self._saved.done} batches again. {advice}")

    def _skip_nothing(self, problem: str) -> RestOfEpoch:
        """Opens the loaders as the trainer alone would."""
        batches = self._recorder.open_unrestored(self._open_loaders, self._unrestored)
        return RestOfEpoch(batches, problem=problem)

    def _give_back(self, comparison: Comparison) -> RestOfEpoch:
        """The trainer gets the batches that were compared, since a dataset may not give them twice."""
        problem = f"{_OTHER_BATCH}. {_NONE_SKIPPED}"
        # The saved order begins with the samples that are done. Without keepstep it is drawn anew.
        is_shuffled = any(draws_its_order(loader) for loader in self._loaders)
        if not self._ranks.all(comparison.holds_all and not is_shuffled):
            return self._skip_nothing(problem)
        self._recorder.rewind()
        return RestOfEpoch(comparison.refetcher.batches, comparison.held, problem)
