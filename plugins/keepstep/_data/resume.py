"""Decides what becomes of the bookmarks in a checkpoint, for every trainer alike."""

import pickle
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from keepstep._data.bookmark import Bookmark, TooLargeError
from keepstep._data.catching_up import RestOfEpoch, carried_states, restore_random, to_end_of_epoch
from keepstep._data.digests import are_alike
from keepstep._data.loaders import (
    Loader,
    are_stateful,
    has_state,
    have_states,
    is_stateful,
    loaded_state,
    why_placeable,
)
from keepstep._data.ranks import Ranks
from keepstep._data.recorder import Recorder, layout_of
from keepstep._data.saving import Bookmarks, gather_bookmarks
from keepstep._data.skipping import DECLARING_THE_DATA, Skipper
from keepstep._data.source import Restart, Skip, Source
from keepstep._data.unrestored_random import UnrestoredRandom
from keepstep._integrations.datasets import forget_loaded_state
from keepstep._report import say
from keepstep._step import Host
from keepstep._step.state.rng.global_state import GENERATORS, RandomState

_OTHER_STATE = "your code has loaded another state into the loader, which keeps it"
_OTHER_COUNT = "the Trainer's step count does not tell the place at which it was saved"
_LOST_BATCH = "the loader's state is past a batch that was not trained on yet"


class Start(Enum):
    """Where an epoch starts."""

    # No bookmark applies, so all is as the trainer alone would have it.
    AS_USUAL = auto()
    # No bookmark applies either, but one has replaced the random state, which the loaders must not notice.
    UNRESTORED = auto()
    # The epoch is a new one. The loaders and the generators are as the saved epoch has left them.
    AFTER_SAVED_EPOCH = auto()
    # The saved epoch goes on, and keepstep brings the loaders to their place.
    AT_SAVED_PLACE = auto()
    # The saved epoch goes on wherever the user has put the loaders. Only the random state is restored.
    AT_USERS_PLACE = auto()

    @property
    def is_within_saved_epoch(self) -> bool:
        return self in (Start.AT_SAVED_PLACE, Start.AT_USERS_PLACE)


class Decision(NamedTuple):
    """How one epoch starts."""

    start: Start = Start.AS_USUAL
    saved: Bookmark | None = None  # It is this rank's bookmark, if every rank has one that fits.
    restart: Restart = Restart()
    has_users_states: bool = False  # Whether the user has loaded the saved states into the loaders.


class Resume:
    """ExactResume's state for a whole run: the loaded bookmarks, and the recorder of the latest epoch."""

    def __init__(self, host: Host, is_data_declared: bool) -> None:
        self.host = host
        self.ranks = Ranks(host.spec.world_size)
        self.is_data_declared = is_data_declared
        self.recorder: Recorder | None = None
        self.taken: Bookmarks | None = None  # They wait here for the next checkpoint.
        self.is_undecided = False  # Whether a checkpoint is loaded, and no epoch has been decided on since.
        self._loaded: list[str] | None = None  # All ranks' bookmarks, as the checkpoint has them.
        self._saved: Bookmark | None = None
        self._why_unreadable = ""
        # These loaders have got a saved state, which some would apply to every later epoch too.
        self._given_states: Sequence[Loader] = ()
        # These are the random states before and after `restore_random_early`.
        self._restored_early: tuple[RandomState, RandomState] | None = None
        self._told: set[str] = set()

    def tell(self, problem: str) -> None:
        """Says why the run is not exact, once for each cause. An empty `problem` says nothing."""
        if problem and problem not in self._told:
            self._told.add(problem)
            say(f"ExactResume: this run may differ from an unbroken one, because {problem}.")

    def take_bookmarks(self, is_needed: bool = True) -> None:
        """Collective, unless a resumed run has not come to its place. Then the loaded ones still hold."""
        self.taken = None
        if self.recorder is None:
            if self.is_undecided:
                self.taken = self._loaded
            return
        progress = self.recorder.progress()
        if progress is None:
            self.taken = self._loaded
            return
        self.taken = gather_bookmarks(self.recorder, self.host.step_count(), progress, self.ranks, is_needed)

    def load(self, bookmarks: list[str] | None, is_resuming: bool) -> None:
        """Reads this rank's bookmark. A damaged one costs the exactness, and never the resume."""
        self._loaded = bookmarks
        self.is_undecided = is_resuming
        self._saved = None
        self._why_unreadable = ""
        if bookmarks is None or not is_resuming:
            return
        if len(bookmarks) != self.ranks.size:
            self._why_unreadable = f"it was saved on {len(bookmarks)} ranks, and not {self.ranks.size}"
            return
        try:
            self._saved = Bookmark.decode(bookmarks[self.ranks.own])
        except pickle.UnpicklingError:
            self._why_unreadable = "its loader's state needs torch.serialization.add_safe_globals to be read"
        except TooLargeError as error:
            self._why_unreadable = f"its record of the random state {error}"
        except Exception:
            self._why_unreadable = "its record of the random state is damaged"

    def restore_random_early(self, needs_loaders: bool) -> Bookmark | None:
        """Follows `load` in a loop that may never show its loader. Returns the bookmark that it has used."""
        if self._saved is None:
            self.tell(self._why_unreadable)
            return None
        if needs_loaders and not self._saved.has_loaders:
            return None
        device = self.host.device()
        before = RandomState(device)
        restore_random(self._saved.random, device)
        self._restored_early = (before, RandomState(device))
        return self._saved

    def decide(self, source: Source) -> Decision:
        """Uses up the loaded bookmark, and says why if it does not fit. Collective if there is one."""
        if not self.is_undecided:
            return Decision()
        saved = self._saved
        self._saved = None
        self.is_undecided = False
        restart = Restart()
        if source.restart is not None:
            restart = source.restart(saved)

        # A rank that had run out waits for its peers, so it is within the epoch if any of them is.
        is_within = self.ranks.any(_is_within(saved, restart))
        has_users_states = False
        refusal = ""
        if source.skip is Skip.NONE:
            has_users_states = self.ranks.all(all(loaded_state(each) is not None for each in source.loaders))
            would_skip = is_within and not has_users_states
            refusal = self.ranks.first_problem(_refusal(saved, source, restart, would_skip))

        if not self._fits_on_all_ranks(saved, source, restart, refusal):
            if self._restored_early is not None and (is_within or refusal):
                return Decision(Start.UNRESTORED)
            return Decision()
        assert saved is not None
        if restart.is_placed_by_user:
            saved = saved.without_states()
        start = Start.AFTER_SAVED_EPOCH
        if is_within:
            start = self._start_within(saved, source, restart)
        return Decision(start, saved, restart, has_users_states)

    def _fits_on_all_ranks(
        self, saved: Bookmark | None, source: Source, restart: Restart, refusal: str
    ) -> bool:
        misfit = self._misfit(saved, source.loaders, restart)
        if misfit is None and refusal:
            misfit = refusal
        misfits = [each for each in self.ranks.gather(misfit) if each is not None]
        self.tell(next((each for each in misfits if each), ""))
        return not misfits

    def _misfit(self, saved: Bookmark | None, loaders: Sequence[Loader], restart: Restart) -> str | None:
        """Why the bookmark cannot be used, or None if it can. The text is empty if it needs no telling."""
        if self._why_unreadable:
            return self._why_unreadable
        if saved is None or saved.step != self.host.step_count() or not saved.has_loaders:
            return restart.if_missing
        if saved.layout != layout_of(loaders, self.host.device()):
            return "the loader's length, its batch size or the kind of device has changed"
        if len({(has_state(loader), is_stateful(loader)) for loader in loaders}) > 1:
            return "only some of the loaders have a state_dict"
        return None

    def _start_within(self, saved: Bookmark, source: Source, restart: Restart) -> Start:
        if source.skip is Skip.BY_STATE and not have_states(source.loaders):
            # The trainer does not place such loaders, so the user cannot have turned that off.
            return Start.AT_SAVED_PLACE
        if restart.is_placed_by_user:
            return Start.AT_USERS_PLACE
        if source.skip is Skip.BY_STATE and are_stateful(source.loaders) and saved.loader_states is None:
            # The trainer's own state is the only record of the place.
            return Start.AT_USERS_PLACE
        if source.skip.goes_by_count and saved.done != restart.done and not saved.is_exhausted:
            self.tell(_OTHER_COUNT)
            return Start.AS_USUAL
        return Start.AT_SAVED_PLACE

    def record(self, source: Source) -> Recorder:
        """Call it just before `iter`. From now on, bookmarks are taken of this epoch."""
        for loader in self._given_states:
            if is_stateful(loader):
                forget_loaded_state(getattr(loader, "dataset", None))
        self._given_states = ()
        self.recorder = Recorder(source, self.host.device(), self.is_data_declared)
        return self.recorder

    def restore_between_epochs(self, decision: Decision, source: Source) -> None:
        """Call it before `record`, for an epoch that starts AFTER_SAVED_EPOCH."""
        saved = decision.saved
        assert saved is not None
        device = self.host.device()
        if not decision.restart.has_restored_random:
            restore_random(saved.random, device)
        if decision.restart.ignores_place:
            return
        may_load_states = source.skip is not Skip.NONE or decision.has_users_states or self.is_data_declared
        if not may_load_states and carried_states(saved, source.loaders):
            # A state may move a loader past its start in the next epoch too, so it is not loaded unasked.
            saved = saved.without_states()
            self._tell_of_unloaded_states(source.loaders)
        to_end_of_epoch(saved, source.loaders, device)
        self._given_states = source.loaders

    def _tell_of_unloaded_states(self, loaders: Sequence[Loader]) -> None:
        for loader in loaders:
            if reason := why_placeable(loader):
                self.tell(
                    f"your code may have placed the loader: {reason}. It does not get its saved state. "
                    f"{DECLARING_THE_DATA}"
                )

    def catch_up(self, decision: Decision, recorder: Recorder) -> RestOfEpoch:
        """Opens an epoch that starts within the saved one, and restores the random state. Collective."""
        saved = decision.saved
        assert saved is not None
        source = recorder.source
        if decision.start is Start.AT_USERS_PLACE:
            if source.skip is Skip.BY_STATE:
                say("ExactResume: the place in the epoch is left to the loader.")
            rest = RestOfEpoch(source.open_loaders())
        else:
            rest = self._skip(saved, recorder, decision.has_users_states)
        recorder.note_skipped()
        restore_random(saved.random, recorder.device)
        self.tell(rest.problem)
        fetches_covered = saved.done + len(saved.ahead) + int(saved.is_exhausted)
        if source.skip is Skip.BY_STATE and saved.fetches_in_states > fetches_covered:
            self.tell(_LOST_BATCH)
        return rest

    def _skip(self, saved: Bookmark, recorder: Recorder, has_users_states: bool) -> RestOfEpoch:
        self._given_states = recorder.loaders
        skipper = Skipper(saved, recorder, self.unrestored_random(), self.ranks)
        skip = recorder.source.skip
        gets_trainers_states = skip is Skip.BY_STATE and have_states(recorder.loaders)
        if skip.goes_by_count or gets_trainers_states or has_users_states:
            # These batches would be left out without keepstep too.
            return skipper.by_count()
        if self.is_data_declared:
            return skipper.as_declared()
        return skipper.if_batches_are_the_same()

    def unrestored_random(self) -> UnrestoredRandom:
        """It serves until a batch is trained on, since a loop may pass over those that are done."""
        device = self.host.device()
        now = RandomState(device)
        unrestored = now
        if self._restored_early is not None:
            before, after = self._restored_early
            # A generator that the script has seeded or used since then is as the script wants it.
            before.restore(set(GENERATORS) - now.differences(after))
            unrestored = RandomState(device)
            now.restore()
        host = self.host
        step = host.step_count()
        return UnrestoredRandom(unrestored, device, is_needed=lambda: host.step_count() == step)


def _is_within(saved: Bookmark | None, restart: Restart) -> bool:
    """Whether the trainer goes on in the saved epoch, as far as this rank can tell."""
    if restart.done is not None:
        return restart.done > 0
    return saved is not None and saved.done > 0 and not saved.is_over


def _refusal(saved: Bookmark | None, source: Source, restart: Restart, would_skip: bool) -> str:
    """Why this rank's loaders must be opened as they would be without keepstep. Empty if they need not."""
    if saved is None:
        return ""
    loaded = [loaded_state(loader) for loader in source.loaders]
    if any(state is not None for state in loaded) and not are_alike(loaded, saved.states):
        return _OTHER_STATE
    if would_skip:
        return restart.refusal
    return ""
