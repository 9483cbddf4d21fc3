"""Keeps a batch that runs several times from changing the user's state outside the model more than once.

What only the failed attempt has changed stays: one run would have changed it too, and it may stand for work
that no retry undoes, such as registering a hook. What the redo changes as well is put back, along with all
that has followed from it, and the batch runs again.

A failure that the user's own code raises is a test's. Its counts and notes must run on, or it would be raised
for ever. They are then put back only along with a tensor beside them, such as the bank that they index.
"""

from collections.abc import Callable, Container, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from keepstep._step.places import Path, Places
from keepstep._step.saved_places import SavedArrays, SavedGenerator, SavedPlaces, SavedScalar
from keepstep._step.saved_values import refuse
from keepstep._step.variables import UNSET, Variable


def _holds_a_graph(value: object) -> bool:
    """As a list does that collects the layers' auxiliary losses. No later pass can use them."""
    if type(value) is not list:
        return False
    return any(issubclass(type(each), Tensor) and each.grad_fn is not None for each in value)


class _AsAttributes(MutableMapping[Path, Any]):
    """Some places, as if they were the attributes of one object."""

    def __init__(self, find: Callable[[], dict[Path, Variable]]) -> None:
        self._find = find
        self._places: dict[Path, Variable] = {}

    def __iter__(self) -> Iterator[Path]:
        found = self._find()
        self._places |= found
        return (path for path, place in found.items() if place.get() is not UNSET)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, path: Path) -> Any:
        value = self._places[path].get()
        if value is UNSET:
            raise KeyError(path)
        return value

    def __setitem__(self, path: Path, value: Any) -> None:
        self._places[path].set(value)

    def __delitem__(self, path: Path) -> None:
        self._places[path].set(UNSET)


class OutsideState:
    def __init__(self) -> None:
        self.places = Places()
        self.is_shortage_real = False  # whether the latest failure has come from an allocator
        self.names_in_tests: set[object] = set()  # of what may decide when an injected failure is raised
        self._others: Sequence[object] = ()  # what the running batch's step reaches besides the model
        self._start: SavedPlaces | None = None  # of the running batch
        self._after_failure: SavedPlaces | None = None  # its first
        self._moving: set[Path] = set()  # the places that every run of the step is taken to change
        self._arrays: set[Path] = set()  # that were changed twice
        self._with_arrays: set[tuple[Any, ...]] = set()  # the paths of their holders
        self._of_zero_grad: set[Path] = set()  # the places that its hooks have changed
        self._after_zero_grad: SavedPlaces | None = None  # of the running batch
        self._is_moved_by_repeats = False
        self._left: set[Path] = set()  # changed by earlier runs of this batch, and not put back
        self._before_this_run: SavedPlaces | None = None

    def _find(self, earlier: Container[Path] = ()) -> dict[Path, Variable]:
        return self.places.find(self._others, earlier)

    def _save(self) -> SavedPlaces:
        return SavedPlaces(self.places, self._find, self._moving)

    def begin_batch(self, others: Sequence[object]) -> None:
        self._others = others
        self._start = self._save()

    def end_batch(self) -> None:
        self._others = ()
        self._start = None
        self._after_failure = None
        self._after_zero_grad = None

    def note_failure(self) -> None:
        self._after_failure = self._after_failure or self._save()

    def note_changes(self) -> None:
        """After a batch that has run once, with no device sync.

        A large tensor that it has written to is copied from now on. A number that it has set may keep a redo
        from doing its work, as in `if step != last_step`, so a failure puts that back at once.
        """
        changed = self._start.changed(may_sync=False) if self._start else {}
        for path in changed.keys() - self._of_zero_grad:
            saved = changed[path]
            is_written_to = isinstance(saved, SavedArrays) and saved.value.has_been_written_to()
            if is_written_to or isinstance(saved, SavedScalar):
                self._moving.add(path)

    def _is_put_back(self, path: Path, value: object = None) -> bool:
        return _holds_a_graph(value) or (path in self._moving and self._is_watched(path))

    def _is_watched(self, path: Path, value: object = None) -> bool:
        """Whether a probe, a part or a block's repeat must leave it as one whole pass would."""
        if self.is_shortage_real or path in self._arrays or _holds_a_graph(value):
            return True
        return path[:-1] in self._with_arrays and path.name not in self.names_in_tests

    def rewind(self) -> None:
        """To the start of the running batch, also before the window's earlier batches are replayed."""
        if self._start:
            self._start.restore(self._is_put_back)

    @contextmanager
    def running_again(self) -> Iterator[None]:
        """Around the passes of a batch whose step has run before. Call `has_changed_twice` inside it."""
        with ExitStack() as undo:
            self._left = set()
            for path, saved, place in self._start or ():
                if not saved.has_changed(place.get()):
                    continue
                if not self._is_put_back(path):
                    self._left.add(path)
                elif isinstance(saved, SavedArrays) and not saved.value.has_copies:
                    if saved.value.has_been_written_to():
                        refuse(f"{path} was changed in place, and is too large to be copied")
                    saved.value.forbid_reading(place, undo)
            if self._left:
                self._before_this_run = self._save()
                undo.callback(setattr, self, "_before_this_run", None)
            yield

    def has_changed_twice(self) -> bool:
        """Whether this run has changed what an earlier one had. If so it is undone, and must be redone."""
        if self._before_this_run is None:
            return False
        twice = {path: saved for path, saved in self._before_this_run.changed().items() if path in self._left}
        self._moving |= twice.keys()
        self._arrays.update(path for path, saved in twice.items() if isinstance(saved, SavedArrays))
        self._with_arrays = {path[:-1] for path in self._arrays}
        if not any(map(self._is_put_back, self._left)):
            return False
        (self._after_failure or self._before_this_run).restore(self._is_watched)
        return True

    def keep(self) -> Callable[[], object]:
        """Returns what puts the state back as it is now, after passes that must leave no trace."""
        saved = self._save()
        return lambda: saved.restore(self._is_watched)

    @contextmanager
    def leaving_no_trace(self, may_sync: bool) -> Iterator[None]:
        """Around a block's repeat. Unless it `may_sync`, it acts only if a repeat has left a trace before."""
        if not (may_sync or self._is_moved_by_repeats):
            yield
            return
        saved = self._save()
        try:
            yield
        finally:
            changed = saved.restore(self._is_watched).values()
            self._is_moved_by_repeats |= not all(isinstance(each, SavedGenerator) for each in changed)

    def as_attributes(self, holders: Container[Path] | None = None) -> MutableMapping[Path, Any]:
        """The places in some holders, or in all. A split joins them as it does the model's attributes."""

        def find() -> dict[Path, Variable]:
            places = self._of_parts().items()
            return {path: place for path, place in places if holders is None or path.holder in holders}

        return _AsAttributes(find)

    def lists(self) -> dict[str, list[Any]]:
        """They join what they append to these as they do the model's outputs."""
        return {str(path): value for path, value in self.as_attributes().items() if type(value) is list}

    def _of_parts(self) -> dict[Path, Variable]:
        """What lies in a list's item is joined with that list."""
        return {
            path: place
            for path, place in self._find().items()
            if self._is_watched(path) and not (path in self._of_zero_grad or path.is_in_a_list)
        }

    @contextmanager
    def around_zero_grad(self, is_split: bool) -> Iterator[None]:
        """Its hooks run once for a batch, so what they change is not what a pass does."""
        if self._start is None:
            yield
            return
        before = self._save()
        yield
        found = before.changed(may_sync=is_split or self._after_failure is not None).items()
        changed = [path for path, saved in found if not isinstance(saved, SavedGenerator)]
        self._of_zero_grad.update(changed)
        if changed:
            self._after_zero_grad = self._save()

    def redo_zero_grad(self) -> None:
        """Where a later pass would have run those hooks."""
        if self._after_zero_grad:
            watched = {path for path in self._of_zero_grad if self._is_watched(path)}
            self._after_zero_grad.restore(lambda path, _: path in watched)
