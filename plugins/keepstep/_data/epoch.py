"""The one iterator over an epoch's batches. It pads short ranks, and it resumes."""

from collections.abc import Callable, Hashable, Iterator
from itertools import chain, islice, repeat
from typing import Protocol

import torch

from keepstep._containers.batches import mapped
from keepstep._data.bookmark import Bookmark
from keepstep._data.catching_up import RestOfEpoch
from keepstep._data.loaders import has_sure_length, length
from keepstep._data.padding import Example, Lengths, Padding, Participation
from keepstep._data.recorder import Recorder
from keepstep._data.resume import Decision, Resume, Start
from keepstep._data.source import Skip, Source
from keepstep._step import NO_BATCH


class Peers(Protocol):
    """The other ranks. The session implements it."""

    def padding(self) -> Padding | None:
        """None unless the ranks are connected, and may have different numbers of batches."""

    def begin_evaluation(self, lengths: Hashable | None, is_padded: bool) -> bool:
        """See `Epoch.begin_evaluation`."""


class Epoch:
    """Gives this rank's batches and then, under Lockstep, NO_BATCH until every rank is done.

    After a checkpoint is loaded it gives the rest of the saved epoch. Making one has no effect. Most adapters
    only iterate over it, which goes through the stages of `open`. An adapter whose trainer calls `iter`
    itself calls those stages, each from the hook in which it is due.
    """

    def __init__(self, source: Source, is_training: bool, peers: Peers, resume: Resume | None) -> None:
        self.source = source
        self.participation = Participation()  # It describes the batch that was handed over last.
        self.resume = resume  # It is None without ExactResume, and in an evaluation.
        self._is_training = is_training
        self._peers = peers
        self._decision = Decision()
        self._recorder: Recorder | None = None
        self._own_batches: Iterator[object] | None = None
        # This rank's first batch of a later loader waits here until the peers have come to that loader.
        self._waiting: object = NO_BATCH
        self._example = Example()
        self._remaining: Callable[[], float] | None = None
        if source.has_sure_length:
            self._remaining = source.remaining

    # Opening

    def open(self) -> Iterator[object]:
        """Opens the loaders at their place, and returns this rank's own batches. Collective after a load."""
        if not (self._is_training or self.source.keeps_ranks_together):
            self.begin_evaluation(tuple(length(loader) for loader in self.source.loaders))
        start = self.decide()
        self.restore()
        self.record()
        dropped = 0
        if start.is_within_saved_epoch:
            batches = self.catch_up().joined()
            if self.source.skip is Skip.BY_DROPPING:
                dropped = self.fetched
        elif start is Start.UNRESTORED and self.resume is not None and self._recorder is not None:
            unrestored = self.resume.unrestored_random()
            batches = self._recorder.open_unrestored(self.source.open_loaders, unrestored)
        else:
            batches = self.source.open_loaders()
        own = self.follow(batches)
        if dropped > 0:
            own = chain(repeat(None, dropped), own)
        if self.source.limit is not None:
            own = islice(own, self.source.limit)
        self._own_batches = own
        return own

    def begin_evaluation(self, lengths: Hashable | None, is_padded: bool = True) -> bool:
        """Returns whether the ranks may differ in their `lengths`, which are None if unknown. Collective.

        Ranks that differ evaluate without votes where the engine allows it, unless the epoch `is_padded`.
        """
        if not self.source.has_sure_length:
            lengths = None
        return self._peers.begin_evaluation(lengths, is_padded)

    def decide(self) -> Start:
        """Finds out where the epoch starts. Collective for the first epoch after a load."""
        if self.resume is not None:
            self._decision = self.resume.decide(self.source)
        return self.start

    def restore(self) -> None:
        """Puts the loaders and the generators as the saved epoch has left them, if this is the next one."""
        if self.resume is not None and self.start is Start.AFTER_SAVED_EPOCH:
            self.resume.restore_between_epochs(self._decision, self.source)

    def record(self) -> None:
        """Notes the state from which the loaders are about to be opened. Checkpoints now get this epoch."""
        if self.resume is not None:
            self._recorder = self.resume.record(self.source)

    def catch_up(self) -> RestOfEpoch:
        """Takes the place of `iter` for an epoch that starts within the saved one. Collective."""
        assert self.resume is not None and self._recorder is not None
        return self.resume.catch_up(self._decision, self._recorder)

    def follow(self, batches: Iterator[object]) -> Iterator[object]:
        """Reads from that iterator of the trainer's from now on. Returns this rank's own batches."""
        if self._recorder is not None:
            batches = self._recorder.recording(batches)
        self._own_batches = batches
        return batches

    def unfollow(self) -> None:
        """Lets go of the trainer's iterator, whose workers must end when the trainer is done with it."""
        self._own_batches = None

    def stop_recording(self) -> None:
        """Checkpoints get no bookmark, because the trainer's fetches cannot be followed."""
        self._recorder = None
        if self.resume is not None:
            self.resume.recorder = None

    def take_bookmarks(self, is_needed: bool = True) -> None:
        """Keeps all ranks' places for a later save, which cannot count on the peers. Collective.

        Without `is_needed`, perhaps no save follows, so a failure is not told.
        """
        if self.resume is not None:
            self.resume.take_bookmarks(is_needed)

    @property
    def is_undecided(self) -> bool:
        """Whether a checkpoint is loaded, and `decide` has not been called since."""
        return self.resume is not None and self.resume.is_undecided

    @property
    def start(self) -> Start:
        return self._decision.start

    @property
    def saved(self) -> Bookmark | None:
        """This rank's loaded bookmark, once `decide` has found that every rank has one that fits."""
        return self._decision.saved

    @property
    def has_users_states(self) -> bool:
        """Whether `decide` has found that the user has loaded the saved states into the loaders."""
        return self._decision.has_users_states

    @property
    def fetched(self) -> int:
        """How many of this rank's batches are recorded, with those that a resume has skipped."""
        if self._recorder is None:
            return 0
        return self._recorder.count

    def tell(self, problem: str) -> None:
        """Tells the user of something in which the trainer makes a resumed run differ. It may be empty."""
        if self.resume is not None:
            self.resume.tell(problem)

    # Reading

    def __iter__(self) -> "Epoch":
        return self

    def __next__(self) -> object:
        """Collective under Lockstep, where a loader that gives None sits that batch out."""
        padding = self._peers.padding()
        if padding is None:
            return next(self.own_batches())
        item = self._next_own_item()
        participation = self._agree_on(item, padding)
        if participation is None:
            raise StopIteration
        self.participation = participation
        if participation.is_padding:
            self._waiting = item
            return NO_BATCH
        if item is None:
            self.participation = participation._replace(is_padding=True)
            return NO_BATCH
        return item

    def own_batches(self) -> Iterator[object]:
        """This rank's batches, with no padding and no vote."""
        if self._own_batches is None:
            return self.open()
        return self._own_batches

    def _next_own_item(self) -> object:
        item = self._waiting
        self._waiting = NO_BATCH
        if item is NO_BATCH and self._has_more():
            return next(self.own_batches(), NO_BATCH)
        return item

    def _has_more(self) -> bool:
        return self.source.has_more is None or self.source.has_more()

    def _agree_on(self, item: object, padding: Padding) -> Participation | None:
        """None once no rank has a batch."""
        if self._remaining is not None:
            remaining = self._remaining()
            if remaining <= 0:
                return None
            return Participation(is_padding=item is NO_BATCH, is_last=remaining == 1)
        if item is NO_BATCH:
            return padding.next_batch(None, has_more=False)
        return padding.next_batch(self.source.loader_index_in(item), self._has_more())

    def take(self, count: int, count_samples: Callable[[object], int]) -> list[tuple[object, Participation]]:
        """The next batches, up to that many, in one vote. It is empty once no rank has any. Collective."""
        own = list(islice(self.own_batches(), count))
        padding = self._peers.padding()
        if padding is None:
            return [(batch, Participation()) for batch in own]
        missing = count - len(own)
        samples = [max(1, count_samples(batch)) for batch in own]
        window = padding.next_window(samples + [0] * missing)
        return list(zip(own + [NO_BATCH] * missing, window, strict=False))

    def shown(self, batch: object) -> object:
        """What the trainer's hooks see: the batch, or for NO_BATCH a copy of the first, perhaps a peer's.

        Call it for every batch on every rank, because it is collective until the example is found.
        """
        padding = self._peers.padding()
        if padding is None:
            return batch
        example = self._example
        if self.source.label is not None:
            example = padding.example_for(self.source.label)
        if not example.is_found:
            padding.find_example(example, batch)
        if batch is NO_BATCH:
            return mapped(example.batch, torch.clone)
        return batch

    # The ranks' lengths

    def longest(self, own: int | None) -> int | None:
        """The count of batches with padding, given this rank's. None if any rank's is unknown. Collective."""
        padding = self._peers.padding()
        if padding is None:
            return own
        return padding.longest(own)

    def compare_lengths(self, is_uneven: bool = False) -> Lengths:
        """For a source with one loader. It `is_uneven` if batches may differ in their sizes. Collective."""
        (loader,) = self.source.loaders
        own = length(loader)
        padding = self._peers.padding()
        if padding is None:
            return Lengths(own, own, may_differ=False)
        longest = padding.longest(own)
        is_alike = has_sure_length(loader) and own is not None and own == longest and not is_uneven
        return Lengths(own, longest, may_differ=padding.any(not is_alike))
