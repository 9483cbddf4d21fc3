"""Keeps a batch that runs several times from changing the user's state outside the model more than once.

What only the failed attempt has changed stays: one run would have changed it too, and it may stand for work
that no retry undoes, such as registering a hook. What the redo changes as well is put back, along with all
that has followed from it, and the batch runs again.

A failure that the user's own code makes up is a test's. Its counts and notes must run on, or it would be
raised for ever. They are then put back only with a tensor beside them, such as the bank that they index.
"""

from collections.abc import Callable, Container, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from keepstep._errors import BatchError
from keepstep._step.state.outside.reach import Reach
from keepstep._step.state.outside.search import Places
from keepstep._step.state.outside.snapshot import SavedArrays, SavedGenerator, SavedPlaces, SavedScalar
from keepstep._step.state.outside.unsaved import UnsavedState
from keepstep._step.state.values.arrays import refuse
from keepstep._step.state.values.places import Path
from keepstep._step.state.values.variables import UNSET, Variable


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
        self.puts_back_all = False  # rather than only the arrays, as after a failure that a test has made up
        self.names_in_tests: set[object] = set()  # of what may decide when an injected failure is raised
        self._others: Sequence[object] = ()  # what the running batch's step reaches besides the model
        self._start: SavedPlaces | None = None  # of the running batch
        self._after_failure: SavedPlaces | None = None  # its first
        self._moving: set[Path] = set()  # the places that every run of the step is taken to change
        self._arrays: dict[tuple[Any, ...], set[Path]] = {}  # that were changed twice, by where they lie
        self._of_zero_grad: set[Path] = set()  # the places that its hooks have changed
        self._after_zero_grad: SavedPlaces | None = None  # of the running batch
        self._is_moved_by_repeats = False
        self._left: set[Path] = set()  # changed by earlier runs of this batch, and not put back
        self._before_this_run: SavedPlaces | None = None
        self._unsaved: UnsavedState | None = None  # since the running batch's first failure
        self._has_changed_unsaved = False

    def _find(self, earlier: Container[Path] = ()) -> dict[Path, Variable]:
        return self.places.find(self._others, earlier)

    def save(self) -> SavedPlaces:
        return SavedPlaces(self.places, self._find, self._moving)

    def begin_batch(self, others: Sequence[object]) -> None:
        self._others = others
        self._start = self.save()

    def end_batch(self) -> None:
        self._others = ()
        self._start = None
        self._after_failure = None
        self._after_zero_grad = None
        if self._unsaved:
            self._unsaved.close()
        self._unsaved = None
        self._has_changed_unsaved = False

    def note_failure(self) -> None:
        self._after_failure = self._after_failure or self.save()

    def watch_unsaved(self, search: Callable[[], tuple[Reach, set[object]]]) -> None:
        """After a failure. `search` gives what the step can get at, and what is saved with the model."""
        if self._unsaved is None:
            assert self._after_failure is not None
            reach, with_model = search()
            saved = with_model | self._after_failure.contents()
            self._unsaved = UnsavedState(reach, saved, arrays_only=not self.puts_back_all)

    def note_remedy(self) -> None:
        """A redo with another remedy may write other values, by rounding or by dropout."""
        self._has_changed_unsaved = False

    def begin_check(self) -> None:
        """What only the real passes have changed, such as an average of the weights, is not the check's."""
        if self._unsaved:
            self._unsaved.forget_changes()

    def overwritten(self) -> dict[Path, object]:
        """What the probes of a split's check have changed, and cannot put back."""
        return self._unsaved.overwritten() if self._unsaved else {}

    def has_changed_unsaved(self) -> bool:
        """After a whole redo. If so, another one must show that the step only overwrites that state."""
        changed = self._unsaved.changed() if self._unsaved else []
        if changed and self._has_changed_unsaved:
            raise BatchError(
                f"Cannot redo the step: each run changes {changed[0]} anew, of which there is no copy. "
                "Change it once for each batch, outside the step, or keep it in a buffer of the model."
            )
        self._has_changed_unsaved |= bool(changed)
        return bool(changed)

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
        if self.puts_back_all or _holds_a_graph(value):
            return True
        arrays = self._arrays.get(path[:-1])
        return arrays is not None and (path in arrays or path.name not in self.names_in_tests)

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
                self._before_this_run = self.save()
                undo.callback(setattr, self, "_before_this_run", None)
            yield

    def has_changed_twice(self) -> bool:
        """Whether this run has changed what an earlier one had. If so it is undone, and must be redone."""
        if self._before_this_run is None:
            return False
        twice = {path: saved for path, saved in self._before_this_run.changed().items() if path in self._left}
        self._moving |= twice.keys()
        for path, saved in twice.items():
            if isinstance(saved, SavedArrays):
                self._arrays.setdefault(path[:-1], set()).add(path)
        if not any(map(self._is_put_back, self._left)):
            return False
        (self._after_failure or self._before_this_run).restore(self._is_watched)
        return True

    def restore(self, saved: SavedPlaces) -> None:
        """After passes that must leave no trace."""
        saved.restore(self._is_watched)

    @contextmanager
    def leaving_no_trace(self, may_sync: bool) -> Iterator[None]:
        """Around a block's repeat. Unless it `may_sync`, it acts only if a repeat has left a trace before."""
        if not (may_sync or self._is_moved_by_repeats):
            yield
            return
        saved = self.save()
        try:
            yield
        finally:
            changed = saved.restore(self._is_watched).values()
            self._is_moved_by_repeats |= not all(isinstance(each, SavedGenerator) for each in changed)

    def as_attributes(self, chosen: Container[Path] | None = None) -> MutableMapping[Path, Any]:
        """The places that are in `chosen`, or all. A split joins them as it does the model's attributes."""

        def is_wanted(path: Path) -> bool:
            if chosen is not None and not path.is_in(chosen):
                return False
            # A list's items may move, and what is appended is joined with the list.
            return self._is_of_parts(path) and not path.is_in_a_list

        def find() -> dict[Path, Variable]:
            return {path: place for path, place in self._find().items() if is_wanted(path)}

        return _AsAttributes(find)

    def changes(self, since: SavedPlaces) -> dict[Path, Any]:
        """The new values of the places that a split's parts may change, other than lists. It may sync."""
        found = {}
        for path, saved, place in since:
            value = place.get()
            is_joined_elsewhere = type(value) is list or isinstance(saved, SavedGenerator)
            if self._is_of_parts(path) and not is_joined_elsewhere and saved.has_changed(value):
                found[path] = value
        return found

    def metrics(self) -> list[nn.Module]:
        """The torchmetrics that the running batch's step names."""
        return self._start.metrics if self._start else []

    def lists(self) -> dict[Path, list[Any]]:
        """They join what they append to these as they do the model's outputs."""
        return {path: value for path, value in self.as_attributes().items() if type(value) is list}

    def values(self, paths: Container[Path]) -> dict[Path, Any]:
        return {path: place.get() for path, place in self._find().items() if path in paths}

    def _is_of_parts(self, path: Path) -> bool:
        return self._is_watched(path) and path not in self._of_zero_grad

    @contextmanager
    def around_zero_grad(self, is_split: bool) -> Iterator[None]:
        """Its hooks run once for a batch, so what they change is not what a pass does."""
        if self._start is None:
            yield
            return
        before = self.save()
        yield
        found = before.changed(may_sync=is_split or self._after_failure is not None).items()
        changed = [path for path, saved in found if not isinstance(saved, SavedGenerator)]
        self._of_zero_grad.update(changed)
        if changed:
            self._after_zero_grad = self.save()

    def redo_zero_grad(self) -> None:
        """Where a later pass would have run those hooks."""
        if self._after_zero_grad:
            watched = {path for path in self._of_zero_grad if self._is_watched(path)}
            self._after_zero_grad.restore(lambda path, _: path in watched)
