"""What an adapter says of its trainer's loaders: how to open them, and the facts in which trainers differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from keepstep._data.bookmark import Bookmark
from keepstep._data.loaders import Loader, has_sure_length

Open = Callable[[], Iterator[object]]


class Skip(Enum):
    """How the trainer alone comes to its place in a resumed epoch. keepstep loses no sample that it keeps."""

    # It reads the loaders from their start, as a plain loop does.
    NONE = auto()
    # It gives stateful loaders their states, and reads others from their start, as Lightning does.
    BY_STATE = auto()
    # It opens the loader at a later batch, as transformers does. The adapter puts `catch_up` in that place.
    BY_OPENING_LATER = auto()
    # It fetches the batches that are done and drops them, as Composer does. It gets None for each of them.
    BY_DROPPING = auto()

    @property
    def goes_by_count(self) -> bool:
        return self in (Skip.BY_OPENING_LATER, Skip.BY_DROPPING)


class Progress(NamedTuple):
    """How far the trainer has come when it saves. By default it is done with all that it has fetched."""

    done: int | None = None
    # The batches that the trainer's iterator has taken from the loaders, and not yet handed over.
    ahead: Sequence[object] = ()
    # These come back in `Bookmark.notes`. "is_over" says that the epoch has no batch left.
    notes: Mapping[str, object] = {}


class Restart(NamedTuple):
    """What the trainer is about to do in its first epoch after it has loaded a checkpoint."""

    # How many batches of the epoch it counts as done. By default the bookmark tells.
    done: int | None = None
    # Whether the user has turned off the trainer's `skip`. The loaders then get no saved state.
    is_placed_by_user: bool = False
    # Whether the user has asked to start the epoch again. Only the random state is then restored.
    ignores_place: bool = False
    # Whether the random state for a new epoch is restored already, and may have been drawn from since.
    has_restored_random: bool = False
    # What the user is told of a checkpoint with no bookmark, for a trainer that is not exact without one.
    if_missing: str = ""
    # Why no batch may be skipped that the trainer alone would read, if the adapter knows a reason.
    refusal: str = ""


@dataclass(frozen=True)
class Source:
    """One epoch's loaders. The defaults fit a trainer that calls `Session.train` once for each batch."""

    loaders: Sequence[Loader]
    # The trainer's `iter`. By default it is that of the only loader.
    open: Open | None = None
    # The trainer takes no more than this many of a rank's batches, counting those that it drops.
    limit: int | None = None
    # How many batches the trainer takes at once.
    window: int = 1
    # Whether its iterator has always taken one batch more than it has handed over.
    looks_ahead: bool = False
    # Whether each item is a tuple of the batch, its index, and its loader's index.
    is_numbered: bool = False
    # Whether its loop has the ranks meet at each batch, so that none can finish an evaluation alone.
    keeps_ranks_together: bool = False

    # These matter where short ranks are padded.

    # Epochs with one label share the example that stands for a padding batch. Others find their own.
    label: str | None = None
    # Whether this rank has a further batch, for a trainer that must know the last batch when it comes.
    has_more: Callable[[], bool] | None = None
    # How many batches the longest rank has left. Where lengths are sure, it saves a vote for each batch.
    remaining: Callable[[], float] | None = None

    # These matter where epochs are resumed.

    skip: Skip = Skip.NONE
    # Opens the loaders after so many batches without loading those, if the trainer can.
    open_after: Callable[[int], Iterator[object]] | None = None
    # It is asked at each save, and gives None while a resumed run has not come to its place. Without it, one
    # batch is done for each call of `Session.train`.
    progress: Callable[[], Progress | None] | None = None
    # It is asked once after a load. It gets this rank's bookmark, which may yet turn out not to fit.
    restart: Callable[[Bookmark | None], Restart] | None = None

    @property
    def has_sure_length(self) -> bool:
        return all(has_sure_length(loader) for loader in self.loaders)

    def open_loaders(self) -> Iterator[object]:
        if self.open is not None:
            return self.open()
        (loader,) = self.loaders
        return iter(loader)

    def batch_in(self, item: object) -> object:
        if self.is_numbered and isinstance(item, tuple):
            return item[0]
        return item

    def loader_index_in(self, item: object) -> int:
        if self.is_numbered and isinstance(item, tuple):
            return int(item[2])
        return 0
