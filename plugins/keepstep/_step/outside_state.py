"""Keeps a batch that runs several times from changing the user's state outside the model more than once.

What only the failed attempt has changed stays: one run would have changed it too, and it may stand for work
that no retry undoes, such as registering a hook. What the redo changes as well is put back, along with all
that has followed from it, and the batch runs again.

A failure that the user's own code raises is a test's. Its counts and notes must run on, or it would be raised
for ever. They are then put back only along with a tensor beside them, such as the bank that they index.
"""

import dis
from collections.abc import Callable, Container, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from keepstep._step.batch_objects import is_array
from keepstep._step.places import Path, Places
from keepstep._step.reach import is_installed
from keepstep._step.saved_places import SavedArrays, SavedGenerator, SavedItems, SavedPlaces, SavedScalar
from keepstep._step.saved_values import refuse
from keepstep._step.variables import UNSET, Variable


def is_raised_by_user(error: BaseException) -> bool:
    """Whether it comes from a `raise` statement in the user's own code, and so from no allocator."""
    last = error.__traceback__
    if last is None:
        return False
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    is_raise = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raise and not is_installed(frame.f_globals.get("__name__", ""))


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
        self._places |= self._find()
        return (path for path, place in list(self._places.items()) if place.get() is not UNSET)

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
        self._others: Sequence[object] = ()  # what the running batch's step reaches besides the model
        self._start: SavedPlaces | None = None  # of the running batch
        self._after_failure: SavedPlaces | None = None  # its first
        self._moving: set[Path] = set()  # the places that every run of the step is taken to change
        self._with_arrays: set[tuple[Any, ...]] = set()  # the holders of the arrays that were changed twice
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

    def note_failure(self) -> None:
        self._after_failure = self._after_failure or self._save()

    def note_changes(self) -> None:
        """After a batch that has run once, with no device sync.

        A large tensor that it has written to is copied from now on. A number that it has set may keep a redo
        from doing its work, as in `if step != last_step`, so a failure puts that back at once.
        """
        for path, saved, place in self._start or ():
            is_set = isinstance(saved, SavedScalar) and saved.has_changed(place.get())
            if is_set or (isinstance(saved, SavedArrays) and saved.value.has_been_written_to()):
                self._moving.add(path)

    def _is_put_back(self, path: Path, value: object = None) -> bool:
        return _holds_a_graph(value) or (path in self._moving and self._is_watched(path))

    def _is_watched(self, path: Path, value: object = None) -> bool:
        """Whether a probe, a part or a block's repeat must leave it as one whole pass would."""
        return self.is_shortage_real or path[:-1] in self._with_arrays or _holds_a_graph(value)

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
        self._with_arrays |= {path[:-1] for path, saved in twice.items() if isinstance(saved, SavedArrays)}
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

    def as_attributes(self) -> MutableMapping[Path, Any]:
        """The parts of a split batch treat these numbers and tensors as they do those of the model."""
        return _AsAttributes(self._watched)

    def lists(self) -> dict[str, list[Any]]:
        """They treat what they append to these as they do the model's outputs."""
        values = {str(path): place.get() for path, place in self._watched().items()}
        return {name: value for name, value in values.items() if type(value) is list}

    def _watched(self) -> dict[Path, Variable]:
        return {path: place for path, place in self._find().items() if self._is_watched(path)}

    def watch_edits(self) -> Callable[[], str]:
        """Returns what names a change since now that no attribute's rule can join, if there is one."""
        start = self._save()

        def edited() -> str:
            for path, saved, place in start:
                if self._is_watched(path) and _is_edited(saved, place.get()):
                    return str(path)
            return ""

        return edited


def _is_edited(saved: object, value: Any) -> bool:
    if isinstance(saved, SavedItems):
        return type(value) is not saved.kind or saved.items.is_edited_in(value)
    if isinstance(saved, SavedArrays) and not saved.is_small_tensor:
        is_numpy = is_array(value) and not issubclass(type(value), Tensor)
        return saved.value.has_been_written_to() or (is_numpy and saved.has_changed(value))
    return False
