"""The resume of a plain loop, whose own code may place its loader, skip in it, or end an epoch early."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from keepstep._data import loaders as about
from keepstep._data.bookmark import Bookmark
from keepstep._data.catching_up import Start, after_the_first, carried_states
from keepstep._data.digests import are_alike
from keepstep._data.loop_progress import LoopProgress, Source
from keepstep._data.loop_steps import LoopSteps
from keepstep._data.placing import DECLARING_THE_DATA
from keepstep._data.reading import Fetching, Reading
from keepstep._data.sampler_epochs import SamplerEpochs
from keepstep._errors import ConfigurationError
from keepstep._guards.exact_resume import ExactResume

_DECLARING_THE_LOOP = (
    "If the loop saves after its step, fetches nothing for later steps, has no skip of its own, and does not "
    "find the epoch's end by an index that starts at 0 on a resume, declare that with "
    "batches(loader, epoch=number, done_when_saved=True)"
)
_MAY_HOLD_BATCHES = (
    "the loop had saved within an optimizer step, or had fetched batches that it may not have trained on, so "
    f"keepstep skips none. {_DECLARING_THE_LOOP}"
)
_OPEN_STEP = (
    "the resumed epoch has ended within an optimizer step, as it does if the loop counts its batches from 0. "
    f"So it now gets as many batches as were skipped, from the loader's start. {_DECLARING_THE_LOOP}"
)
_NO_NUMBER = (
    "without the epoch's number keepstep cannot tell whether the script has moved on to the next epoch, so "
    "it skips no batch. Pass batches(loader, epoch=number). A state that was saved without that also needs a "
    f"declaration, which is true only if the script goes on in the saved epoch. {_DECLARING_THE_LOOP}"
)
_OTHER_STATE = "your code has loaded another state into the loader, which keeps it"
_SECOND_FETCH = "the resumed loop has fetched a second batch before any backward, as if it skipped by itself"


def _is_numbered(epoch: int | None, saved: Bookmark) -> bool:
    return epoch is not None and saved.notes.get("epoch") is not None


def _has_another_state(loader: object, saved: Bookmark) -> bool:
    loaded = about.loaded_state(loader)
    _, states = saved.loader_states or (0, [])
    return loaded is not None and not are_alike([loaded], states)


class LoopResume:
    """One for a whole run. `save` and `batches` are collective."""

    def __init__(self, guard: ExactResume, engine_counts_steps: bool) -> None:
        self._guard = guard
        # An engine that counts the batches of a step knows nothing of epochs.
        self._steps = LoopSteps(is_carried=engine_counts_steps)
        self._sampler_epochs = SamplerEpochs()
        guard.cleanup.enter_context(self._sampler_epochs.watching())
        self._progress: LoopProgress | None = None
        self._epoch: int | None = None
        self._sampler_epoch: int | None = None
        self._is_done_when_saved = False
        # The bookmark whose skip may have left nothing of its epoch, until the next backward pass.
        self._emptied: Bookmark | None = None

    def loaded(self) -> None:
        guard = self._guard
        if guard.saved is None:
            guard.tell(guard.problem)
            return
        if guard.saved.notes.get("carries_steps"):
            self._steps.is_carried = True
        if guard.saved.notes.get("calls_step"):
            self._steps.calls_step = True
        guard.restore_random_early(guard.saved)

    def mark(self) -> None:
        guard = self._guard
        done = None
        if self._progress is None:
            guard.open([], Fetching())
        elif not (self._is_done_when_saved or self._steps.is_open()):
            done = self._progress.done()
        assert guard.reading is not None
        # An uncertain place is saved too, so that it can still be declared for the resume.
        guard.mark(
            done,
            epoch=self._epoch,
            sampler_epoch=self._sampler_epoch,
            calls_step=self._steps.calls_step,
            carries_steps=self._steps.is_carried,
            is_over=guard.reading.is_exhausted,
            may_hold_batches=done is None and not self._is_done_when_saved,
        )

    def before_backward(self, closes_window: bool) -> None:
        self._emptied = None
        self._steps.before_backward(closes_window)
        if self._progress:
            self._progress.before_backward()

    def after_step(self) -> None:
        self._steps.after_step()

    def batches(self, loader: Iterable[Any], epoch: int | None, is_done_when_saved: bool) -> Iterator[Any]:
        guard = self._guard
        self._epoch = epoch
        self._sampler_epoch = self._sampler_epochs.of(loader)
        self._is_done_when_saved = is_done_when_saved
        self._steps.begin_epoch()
        start = partial(iter, loader)
        is_mid_epoch = False
        is_placed_by_user = False
        refusal = ""
        if guard.is_resuming:
            # A rank that had run out waits for its peers.
            is_mid_epoch = any(guard.gather(guard.saved is not None and self._is_within(guard.saved)))
            is_placed_by_user = all(guard.gather(about.loaded_state(loader) is not None))
            own_refusal = self._refusal(loader, would_skip=is_mid_epoch and not is_placed_by_user)
            refusal = next(filter(None, guard.gather(own_refusal)), "")
        saved = guard.take_saved([loader], "the state has no record of the place in the epoch", refusal)
        if saved and not is_mid_epoch:
            self._restore_between_epochs(saved, loader, is_placed_by_user)
        reading = guard.open([loader], Fetching())
        if saved and is_mid_epoch:
            source = self._rest_of_epoch(saved, reading, start, is_placed_by_user)
        elif is_mid_epoch or refusal:
            source = Source(reading.following(guard.open_alone(start)))
        else:
            source = Source(reading.following(start()))
            if self._emptied and self._emptied.layout == guard.layout([loader]):
                source.undo_skip = partial(self._undo_skip_of_last_epoch, self._emptied, reading, start)
        self._progress = LoopProgress(reading, self._progress)
        return self._progress.following(source)

    def _is_within(self, saved: Bookmark) -> bool:
        """False if the script is known to have moved on from the saved epoch."""
        if not saved.done:
            return False
        if _is_numbered(self._epoch, saved):
            return bool(saved.notes["epoch"] == self._epoch)
        if saved.notes.get("sampler_epoch") not in (None, self._sampler_epoch):
            return False
        return not saved.notes["is_over"]

    def _rest_of_epoch(
        self, saved: Bookmark, reading: Reading, start: Start, is_placed_by_user: bool
    ) -> Source:
        rest = self._guard.reopen(saved, start, is_skipped_anyway=is_placed_by_user)
        batches = reading.following(about.after(rest.taken, rest.batches))
        if not reading.count or is_placed_by_user or self._is_done_when_saved:
            return Source(batches)
        # The loop has not said that it expects the skip, which shifts the indices of its batches.
        length = about.length(reading.loaders[0])
        if length is None or length == reading.count:
            self._emptied = saved
        if length is not None:
            batches = chain(batches, self._making_up_the_count(saved, reading, start))
        return Source(batches, partial(self._undo_skip, saved, reading, start))

    def _making_up_the_count(self, saved: Bookmark, reading: Reading, start: Start) -> Iterator[Any]:
        """A loop that waits for the index of the loader's last batch would never make its last step.

        With as many batches as it has without keepstep, any loop ends the epoch as it would then.
        """
        if self._steps.is_carried or not self._steps.is_open():
            return
        self._guard.tell(_OPEN_STEP)
        batches = start()
        yield from islice(batches, saved.done)
        if not about.can_be_read_again(reading.loaders[0]):
            # It may keep its place, and would begin the next epoch there.
            for _ in batches:
                pass

    def _refusal(self, loader: object, would_skip: bool) -> str:
        """Why this rank's loader must be opened as it would be without keepstep. Empty if it need not."""
        saved = self._guard.saved
        if saved is None:
            return ""
        if _has_another_state(loader, saved):
            return _OTHER_STATE
        if not would_skip:
            return ""
        if not self._can_tell_the_epoch(saved):
            return _NO_NUMBER
        if saved.notes.get("may_hold_batches") and not self._is_done_when_saved:
            return _MAY_HOLD_BATCHES
        return ""

    def _can_tell_the_epoch(self, saved: Bookmark) -> bool:
        if _is_numbered(self._epoch, saved):
            return True
        if self._epoch is not None and self._is_done_when_saved:
            return True
        # If the state lacks the sampler's number, the order of the batches shows whether it is another.
        return self._sampler_epoch is not None

    def _restore_between_epochs(self, saved: Bookmark, loader: object, is_placed_by_user: bool) -> None:
        """A state may move a loader past its start in the next epoch too, so it is not loaded unasked."""
        guard = self._guard
        if carried_states(saved, [loader]) and not (is_placed_by_user or guard.options.same_data):
            saved = saved._replace(loader_states=None)
            if reason := about.why_placeable(loader):
                guard.tell(
                    f"your code may have placed the loader: {reason}. It does not get its saved state. "
                    f"{DECLARING_THE_DATA}"
                )
        guard.restore_between_epochs(saved, [loader])

    def _undo_skip(self, saved: Bookmark, reading: Reading, start: Start) -> Iterator[Any]:
        """Each further batch comes at the index that it has without keepstep, whatever the loop skips."""
        if self._guard.options.same_data and not about.can_be_read_again(reading.loaders[0]):
            raise ConfigurationError(
                f"batches() has left out the {saved.done} batches that were done, and {_SECOND_FETCH}. If it "
                f"does, remove that skip, or same_data. {_DECLARING_THE_LOOP}."
            )
        self._emptied = None
        self._guard.tell(
            f"{_SECOND_FETCH}. So it gets the epoch from the second batch on. {_DECLARING_THE_LOOP}"
        )
        return after_the_first(saved, reading, start)

    def _undo_skip_of_last_epoch(self, saved: Bookmark, reading: Reading, start: Start) -> Iterator[Any]:
        """A loop that counts through the epochs passes over the emptied one, and then begins this one."""
        passed_over = self._undo_skip(saved, reading, start)

        def passes() -> Iterator[Iterator[Any]]:
            yield passed_over
            reading.begin()
            yield reading.following(start())

        return chain.from_iterable(passes())
