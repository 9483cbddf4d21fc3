"""The epochs of a plain loop, whose own code may skip in its loader, read ahead, or end an epoch early.

A trainer's adapter knows how its trainer reads. Nobody knows that of a user's loop, so it is worked out from
the loop's calls, and a skip that turns out to be unexpected is taken back.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice

from keepstep._data.bookmark import Bookmark
from keepstep._data.catching_up import from_second_batch
from keepstep._data.epoch import Epoch
from keepstep._data.loaders import Loader, can_be_read_again, length
from keepstep._data.loop_progress import LoopBatches, LoopProgress
from keepstep._data.loop_steps import LoopSteps
from keepstep._data.prepared_loaders import PreparedLoader
from keepstep._data.recorder import Recorder, layout_of
from keepstep._data.resume import Start
from keepstep._data.sampler_epochs import SamplerEpochs
from keepstep._data.saving import own_bookmark
from keepstep._data.source import Progress, Restart, Source
from keepstep._errors import ConfigurationError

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
_NO_RECORD = "the state has no record of the place in the epoch"
_SECOND_FETCH = "the resumed loop has fetched a second batch before any backward, as if it skipped by itself"


class PlainLoop:
    """Follows a user's loop for a whole run. It pads no rank, since such a loop cannot take NO_BATCH."""

    def __init__(
        self, make_epoch: Callable[[Source], Epoch], engine_counts_steps: bool, cleanup: ExitStack
    ) -> None:
        """`make_epoch` is `Session.epoch`, of a session that has ExactResume."""
        resume = make_epoch(Source([])).resume
        assert resume is not None
        self._resume = resume
        self._make_epoch = make_epoch
        # An engine that counts the batches of a step knows nothing of epochs.
        self._steps = LoopSteps(is_carried=engine_counts_steps)
        self._sampler_epochs = SamplerEpochs()
        cleanup.enter_context(self._sampler_epochs.watching())
        self._progress: LoopProgress | None = None
        self._prepared: PreparedLoader | None = None
        # An epoch is held only while it opens, since it would keep the loader's workers alive.
        self._opening: Epoch | None = None
        # The next three are what the script has said of its current epoch.
        self._number: int | None = None
        self._sampler_number: int | None = None
        self._is_done_when_saved = False
        # This is the bookmark whose skip may have left nothing of its epoch, until the next backward pass.
        self._emptied: Bookmark | None = None

    def after_load(self, is_asked_for: bool) -> None:
        """Restores the random state at once, because the loop may never show its loader.

        A loop that has neither shown one nor asked for the load finds its place by itself. It may do so from
        its seed, and would get other batches from another random state.
        """
        saved = self._resume.restore_random_early(needs_loaders=not is_asked_for)
        if saved is None:
            return
        if saved.notes.get("carries_steps"):
            self._steps.is_carried = True
        if saved.notes.get("calls_step"):
            self._steps.calls_step = True

    def before_save(self) -> None:
        """A loop that has shown no loader still gets a bookmark, for its random state."""
        if self._progress is None:
            self._resume.record(Source([], progress=self._progress_at_save))

    def own_bookmark(self) -> str:
        """Returns this rank's place as text. Unlike the session's `state_dict`, it is not collective."""
        self.before_save()
        assert self._resume.recorder is not None
        return own_bookmark(self._resume.recorder, self._resume.host.step_count(), self._progress_at_save())

    def before_backward(self, closes_window: bool) -> None:
        self._emptied = None
        self._steps.before_backward(closes_window)
        if self._progress is not None:
            self._progress.before_backward()

    def after_step(self) -> None:
        self._steps.after_step()

    def batches(self, loader: Loader, number: int | None, is_done_when_saved: bool) -> Iterator[object]:
        """One epoch of the loader, or the rest of the saved one. Collective after a load."""
        self._number = number
        self._sampler_number = self._sampler_epochs.of(loader)
        self._is_done_when_saved = is_done_when_saved
        self._steps.begin_epoch()

        prepared = PreparedLoader(loader)
        self._prepared = prepared
        open_loader = partial(self._open, prepared)
        source = Source([prepared.shown], open_loader, progress=self._progress_at_save, restart=self._restart)
        epoch = self._make_epoch(source)
        self._opening = epoch
        try:
            batches = LoopBatches(epoch.open())
        finally:
            self._opening = None
        if epoch.saved is not None and epoch.start.is_within_saved_epoch:
            prepared.resume(epoch.saved, has_moved_on=False)
            batches.iterator = chain(batches.iterator, prepared.ending())
        recorder = self._resume.recorder
        assert recorder is not None
        if epoch.saved is not None and epoch.start is Start.AT_SAVED_PLACE:
            if recorder.count > 0 and not (epoch.has_users_states or is_done_when_saved):
                self._allow_for_unexpected_skip(batches, epoch.saved, recorder)
        elif self._emptied is not None and self._emptied.layout == layout_of(source.loaders, recorder.device):
            batches.undo_skip = partial(self._undo_skip_of_last_epoch, self._emptied, recorder)
        self._progress = LoopProgress(recorder, self._progress)
        return self._progress.following(batches)

    def _open(self, prepared: PreparedLoader) -> Iterator[object]:
        epoch = self._opening
        if epoch is not None and epoch.saved is not None:
            prepared.resume(epoch.saved, has_moved_on=not epoch.start.is_within_saved_epoch)
        return prepared.open()

    def _progress_at_save(self) -> Progress:
        """An uncertain place is saved too, so that the loop can still be declared for the resume."""
        assert self._resume.recorder is not None
        done = None
        if self._progress is not None and not (self._is_done_when_saved or self._steps.is_open()):
            done = self._progress.done()
        notes: dict[str, object] = {
            "epoch": self._number,
            "sampler_epoch": self._sampler_number,
            "calls_step": self._steps.calls_step,
            "carries_steps": self._steps.is_carried,
            "is_over": self._resume.recorder.is_exhausted,
            "may_hold_batches": done is None and not self._is_done_when_saved,
        }
        if self._prepared is not None:
            notes |= self._prepared.notes(self._resume.recorder)
        return Progress(done, notes=notes)

    def _restart(self, saved: Bookmark | None) -> Restart:
        restart = Restart(done=0, has_restored_random=True, if_missing=_NO_RECORD)
        if saved is None:
            return restart
        if not self._has_moved_on(saved):
            restart = restart._replace(done=saved.done)
        if not self._can_tell_the_epoch(saved):
            return restart._replace(refusal=_NO_NUMBER)
        if saved.notes.get("may_hold_batches") and not self._is_done_when_saved:
            return restart._replace(refusal=_MAY_HOLD_BATCHES)
        return restart

    def _has_both_numbers(self, saved: Bookmark) -> bool:
        return self._number is not None and saved.notes.get("epoch") is not None

    def _has_moved_on(self, saved: Bookmark) -> bool:
        """Whether the script is known to be in another epoch than the saved one."""
        if self._has_both_numbers(saved):
            return saved.notes["epoch"] != self._number
        if saved.notes.get("sampler_epoch") not in (None, self._sampler_number):
            return True
        return saved.is_over

    def _can_tell_the_epoch(self, saved: Bookmark) -> bool:
        if self._has_both_numbers(saved):
            return True
        if self._number is not None and self._is_done_when_saved:
            return True
        # If the state lacks the sampler's number, the order of the batches shows whether it is another.
        return self._sampler_number is not None

    def _allow_for_unexpected_skip(self, batches: LoopBatches, saved: Bookmark, recorder: Recorder) -> None:
        """The loop has not said that it expects the skip, which shifts the indices of its batches."""
        loader_length = length(recorder.loaders[0])
        if loader_length is None or loader_length == recorder.count:
            self._emptied = saved
        if loader_length is not None:
            batches.iterator = chain(batches.iterator, self._making_up_the_count(saved, recorder))
        batches.undo_skip = partial(self._undo_skip, saved, recorder)

    def _making_up_the_count(self, saved: Bookmark, recorder: Recorder) -> Iterator[object]:
        """A loop that waits for the index of the loader's last batch would never make its last step.

        With as many batches as it has without keepstep, any loop ends the epoch as it would then.
        """
        if self._steps.is_carried or not self._steps.is_open():
            return
        self._resume.tell(_OPEN_STEP)
        batches = recorder.source.open_loaders()
        yield from islice(batches, saved.done)
        if not can_be_read_again(recorder.loaders[0]):
            # It may keep its place, and would begin the next epoch there.
            for _ in batches:
                pass

    def _undo_skip(self, saved: Bookmark, recorder: Recorder) -> Iterator[object]:
        """Each further batch comes at the index that it has without keepstep, whatever the loop skips."""
        if self._resume.is_data_declared and not can_be_read_again(recorder.loaders[0]):
            raise ConfigurationError(
                f"batches() has left out the {saved.done} batches that were done, and {_SECOND_FETCH}. If it "
                f"does, remove that skip, or same_data. {_DECLARING_THE_LOOP}."
            )
        self._emptied = None
        self._resume.tell(
            f"{_SECOND_FETCH}. So it gets the epoch from the second batch on. {_DECLARING_THE_LOOP}"
        )
        return from_second_batch(saved, recorder)

    def _undo_skip_of_last_epoch(self, saved: Bookmark, recorder: Recorder) -> Iterator[object]:
        """A loop that counts through the epochs passes over the emptied one, and then begins this one."""
        passed_over = self._undo_skip(saved, recorder)

        def both_epochs() -> Iterator[Iterator[object]]:
            yield passed_over
            recorder.begin()
            yield recorder.recording(recorder.source.open_loaders())

        return chain.from_iterable(both_epochs())
