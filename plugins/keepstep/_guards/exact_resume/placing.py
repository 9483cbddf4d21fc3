"""Decides which batches of a resumed epoch are dropped. All of it is collective.

A resume loses no sample that the trainer alone would have trained on. Under a trainer that skips, keepstep
drops as many batches as it would. Under any other, they are dropped only if they match what the bookmark
knows of those that were trained on, or if the user has declared that they are the same.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from keepstep._errors import CheckpointError
from keepstep._guards.exact_resume import loaders as about
from keepstep._guards.exact_resume.bookmark import Bookmark
from keepstep._guards.exact_resume.catching_up import Rereading, Start, by_states, has_arrived, restore_random
from keepstep._guards.exact_resume.comparing import Comparison
from keepstep._guards.exact_resume.reading import Reading
from keepstep._guards.exact_resume.stored_batches import restored
from keepstep._report import say, with_argument

_REFETCHED = 3  # after a skip. A loader that looks ahead has made the last batch in the fetch before.
_MANY_BATCHES = 1000

_OTHER_BATCH = "the loader has given another batch than before at the same place"
_UNKNOWN = "the batches do not show whether the loader starts where it did before"
_TOO_MANY = "the batches that are done are too many to hold while they are compared"
_SAME_DATA = with_argument("exact_resume", "same_data", "True")
_DECLARE = f"If it gives the saved epoch's samples from the first one on, declare that with {_SAME_DATA}"
_NONE_SKIPPED = f"No batch is skipped: the loader is read from where it starts. {_DECLARE}"
_REPEATS = f"the loader repeats its batches, and no whole pass of them is skipped. {_DECLARE}"
_WAYS_ON = f"{_DECLARE}. Otherwise pass exact_resume=False."
_MAY_LACK_A_PASS = (
    "ExactResume cannot tell whether the epoch is over. The resume has skipped one pass of an iterator that "
    f"repeats its batches. If you had placed it past that pass yourself, one is now missing. {_WAYS_ON}"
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

    def _on_any_rank(self, flag: bool) -> bool:
        return not self._on_all_ranks(not flag)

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
        is_indexed = self._on_all_ranks(all(map(about.can_be_read_again, self._reading.loaders)))
        comparison = Comparison(self._saved, self._reading, start, is_indexed)
        if not self._on_all_ranks(comparison.can_tell()):
            return self._anew(start, _UNKNOWN)
        if not self._on_all_ranks(comparison.opens_alike()):
            return self._give_back(start, comparison, _OTHER_BATCH)
        self._tell_of_wait()
        if not self._on_all_ranks(comparison.read_on()):
            return self._give_back(start, comparison, _TOO_MANY)
        if not self._on_all_ranks(comparison.has_gone_on_alike()):
            return self._give_back(start, comparison, _OTHER_BATCH)
        is_at_start = comparison.is_at_start_of_pass()
        if self._on_any_rank(is_at_start or comparison.has_left_out_passes):
            return self._within_the_pass(comparison, is_at_start)
        return Rest(comparison.rereading.batches)

    def _within_the_pass(self, comparison: Comparison, is_at_start: bool) -> Rest:
        """For a stream that repeats. A rank at the start of a pass gets back all that it has compared."""
        is_one_shot = all(map(about.is_one_shot, self._reading.loaders))
        if is_at_start and is_one_shot and not comparison.holds_all:
            # The pass cannot come back. The next one takes its place, which fails only if there is a last.
            self._reading.error_at_end = _MAY_LACK_A_PASS
            is_at_start = False
        comparison = self._reopened_if(is_at_start and not comparison.holds_all, comparison, _UNKNOWN)
        if not is_at_start:
            return Rest(comparison.rereading.batches, problem=_REPEATS)
        self._reading.rewind()
        return Rest(comparison.rereading.batches, comparison.held, _REPEATS)

    def _anew(self, start: Start, cause: str) -> Rest:
        """Opens the loaders as the trainer alone would."""
        restore_random(self._saved.random, self._reading.device)
        self._reading.begin()
        return Rest(start(), [], f"{cause}. {_NONE_SKIPPED}")

    def _give_back(self, start: Start, comparison: Comparison, cause: str) -> Rest:
        """The trainer gets all the batches that were loaded to be compared."""
        is_indexed = comparison.is_indexed
        # The saved order begins with the samples that are done. Without keepstep it is drawn anew.
        is_shuffled = any(map(about.draws_its_order, self._reading.loaders))
        can_hand_over = self._on_all_ranks(comparison.holds_all and not (is_indexed and is_shuffled))
        if is_indexed and not can_hand_over:
            return self._anew(start, cause)
        comparison = self._reopened_if(not can_hand_over, comparison, cause)
        self._reading.rewind()
        return Rest(comparison.rereading.batches, comparison.held, f"{cause}. {_NONE_SKIPPED}")

    def _reopened_if(self, must_reopen: bool, comparison: Comparison, cause: str) -> Comparison:
        """Raises on all ranks unless the loaders start over on each that `must_reopen` them."""
        starts_over = True
        if must_reopen:
            comparison = comparison.anew()
            starts_over = comparison.opens_alike()
        if not self._on_all_ranks(starts_over):
            raise CheckpointError(
                f"ExactResume cannot find the checkpoint's place in the data, because {cause}. It has read "
                f"up to batch {self._saved.done} to compare them, and the loader does not start over when it "
                f"is opened again. {_WAYS_ON}"
            )
        return comparison
