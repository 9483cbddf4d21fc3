"""Keeps a batch that runs several times from changing the user's state outside the model more than once.

What only the failed attempt has changed stays: one run would have changed it too, and it may stand for work
that no retry undoes, such as registering a hook. What the redo changes as well is put back, along with all
that has followed from it, and the batch runs again.

A failure that the user's own code makes up is a test's. Its counts and notes must run on, or it would be
raised for ever. They are then put back only with a tensor beside them, such as the bank that they index.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from torch import nn

from keepstep._containers.arrays import is_tensor
from keepstep._errors import BatchError
from keepstep._step.state.outside.reach import Reach
from keepstep._step.state.outside.search import Places
from keepstep._step.state.outside.snapshot import OutsideSnapshot
from keepstep._step.state.outside.unsaved import UnsavedState
from keepstep._step.state.values.arrays import SavedArrays
from keepstep._step.state.values.places import Path, SavedPlaces
from keepstep._step.state.values.refusing import refuse
from keepstep._step.state.values.variables import Variable, VariableMap
from keepstep._step.state.values.watcher import SavedGenerator, SavedReference


def _holds_a_graph(value: object) -> bool:
    """Such a list collects the layers' auxiliary losses. No later pass can use them, so they always go."""
    if type(value) is not list:
        return False
    return any(is_tensor(item) and item.grad_fn is not None for item in value)


@dataclass
class _Batch:
    """What is kept from the start of a batch until its end."""

    # The step holds these besides the model.
    of_step: Sequence[object] = ()
    start: OutsideSnapshot | None = None
    after_zero_grad: OutsideSnapshot | None = None
    after_first_failure: OutsideSnapshot | None = None
    # Earlier runs of the batch have changed these places, which have not been put back.
    left_changed: set[Path] = field(default_factory=set)
    before_this_run: OutsideSnapshot | None = None
    unsaved: UnsavedState | None = None
    has_changed_unsaved: bool = False


class OutsideState:
    """Saves the state outside the model for each batch, and learns which of it a redo must put back."""

    def __init__(self) -> None:
        self.places = Places()
        # If this is False, as after a test's failure, only arrays and what lies beside them are put back.
        self.puts_back_all = False
        # Variables and attributes with these names may decide when a test raises its failure.
        self.names_in_tests: set[object] = set()
        self._batch = _Batch()
        # Every run of the step is taken to change these places.
        self._moving: set[Path] = set()
        # These arrays were changed by two runs of one batch. They are listed by the keys of their holders.
        self._moving_arrays: dict[tuple[object, ...], set[Path]] = {}
        self._changed_by_zero_grad: set[Path] = set()
        self._is_changed_by_recomputing = False

    # A healthy batch makes only the calls of this first group.

    def begin_batch(self, of_step: Sequence[object], same_moment: SavedPlaces | None) -> None:
        """An array that a snapshot of the `same_moment` has just copied is not copied a second time."""
        self._batch.of_step = of_step
        self._batch.start = OutsideSnapshot(self.places, self._of_step, self._moving, same_moment)

    def metrics(self) -> list[nn.Module]:
        """Returns the torchmetrics that the running batch's step names."""
        if self._batch.start is None:
            return []
        return self._batch.start.metrics

    @contextmanager
    def around_zero_grad(self, is_split: bool) -> Iterator[None]:
        """The hooks of `zero_grad` run once for a batch, so what they change is not what a pass does."""
        if self._batch.start is None:
            yield
            return
        before = self.save()
        yield
        may_sync = is_split or self._batch.after_first_failure is not None
        changed = [
            path for path, saved, _ in before.changes(may_sync) if not isinstance(saved, SavedGenerator)
        ]
        self._changed_by_zero_grad.update(changed)
        if changed:
            self._batch.after_zero_grad = self.save()

    def note_changes(self) -> None:
        """Learns from a batch that has run once, with no device sync.

        A large tensor that it has written to is copied from now on. A number that it has set may keep a redo
        from doing its work, as in `if step != last_step`, so a failure puts that back at once.
        """
        if self._batch.start is None:
            return
        for path, saved, _ in self._batch.start.changes(may_sync=False):
            if path in self._changed_by_zero_grad:
                continue
            is_written_to = isinstance(saved, SavedArrays) and saved.has_been_written_to()
            if is_written_to or isinstance(saved, SavedReference):
                self._moving.add(path)

    def end_batch(self) -> None:
        unsaved = self._batch.unsaved
        self._batch = _Batch()
        if unsaved:
            unsaved.close()

    # These follow a failure.

    def note_failure(self) -> None:
        if self._batch.after_first_failure is None:
            self._batch.after_first_failure = self.save()

    @property
    def watches_unsaved(self) -> bool:
        return self._batch.unsaved is not None

    def watch_unsaved(self, reach: Reach, saved_with_model: set[object]) -> None:
        """Watches, until the batch ends, all that the step can reach and that no snapshot has."""
        assert self._batch.after_first_failure is not None
        saved = saved_with_model | self._batch.after_first_failure.contents()
        self._batch.unsaved = UnsavedState(reach, saved, arrays_only=not self.puts_back_all)

    def note_remedy(self) -> None:
        """A redo with another remedy may write other values, by rounding or by dropout."""
        self._batch.has_changed_unsaved = False

    def rewind(self) -> None:
        """Goes back to the start of the running batch, also before the window's earlier ones are replayed."""
        if self._batch.start:
            self._batch.start.undo_changes(self._is_rewound)

    @contextmanager
    def running_again(self) -> Iterator[None]:
        """Surrounds the passes of a batch whose step has run before. Call `has_changed_twice` inside it."""
        batch = self._batch
        with ExitStack() as undo:
            batch.left_changed = self._check_what_is_left(undo)
            if batch.left_changed:
                batch.before_this_run = self.save()
            try:
                yield
            finally:
                batch.before_this_run = None

    def redo_zero_grad(self) -> None:
        """Makes the changes of its hooks again, at the point where a later pass would have run them."""
        if self._batch.after_zero_grad:
            watched = {path for path in self._changed_by_zero_grad if self._is_watched(path)}
            self._batch.after_zero_grad.undo_changes(lambda path, _: path in watched)

    def has_changed_twice(self) -> bool:
        """Returns whether this run has changed what an earlier one had. If so, both are undone for a redo."""
        batch = self._batch
        if batch.before_this_run is None:
            return False
        for path, saved, _ in batch.before_this_run.changes():
            if path in batch.left_changed:
                self._moving.add(path)
                if isinstance(saved, SavedArrays):
                    self._moving_arrays.setdefault(path[:-1], set()).add(path)
        if not any(self._is_rewound(path) for path in batch.left_changed):
            return False
        if batch.after_first_failure:
            self.restore(batch.after_first_failure)
        else:
            self.restore(batch.before_this_run)
        return True

    def has_changed_unsaved(self) -> bool:
        """Asks after a whole redo. If it has, another redo must show that the step only overwrites that."""
        batch = self._batch
        if batch.unsaved is None:
            return False
        changed = batch.unsaved.changed()
        if not changed:
            return False
        if batch.has_changed_unsaved:
            raise BatchError(
                f"Cannot redo the step: each run changes {changed[0]} anew, of which there is no copy. "
                "Change it once for each batch, outside the step, or keep it in a buffer of the model."
            )
        batch.has_changed_unsaved = True
        return True

    # These surround passes that must leave no trace.

    def save(self) -> OutsideSnapshot:
        return OutsideSnapshot(self.places, self._of_step, extra=self._moving)

    def restore(self, snapshot: OutsideSnapshot) -> None:
        snapshot.undo_changes(self._is_watched)

    @contextmanager
    def leaving_no_trace(self, may_sync: bool) -> Iterator[None]:
        """Surrounds a recomputed block. Unless it `may_sync`, it acts only if one has left a trace before."""
        if not (may_sync or self._is_changed_by_recomputing):
            yield
            return
        snapshot = self.save()
        try:
            yield
        finally:
            restored = snapshot.undo_changes(self._is_watched)
            if not all(isinstance(saved, SavedGenerator) for saved in restored):
                self._is_changed_by_recomputing = True

    # A split uses these to check and to join what its microbatches change.

    def begin_check(self) -> None:
        """What only the real passes have changed, such as an average of the weights, is not the check's."""
        if self._batch.unsaved:
            self._batch.unsaved.forget_changes()

    def overwritten(self) -> dict[Path, object]:
        """Returns what the check's probes have changed, and cannot put back."""
        if self._batch.unsaved is None:
            return {}
        return self._batch.unsaved.overwritten()

    def as_attributes(self, chosen: Container[Path] | None = None) -> VariableMap[Path]:
        """Returns the `chosen` places, or all, for a split to join as it does the model's attributes."""

        def is_wanted(path: Path) -> bool:
            if chosen is not None and not path.is_in(chosen):
                return False
            # A list's items may move, and what is appended is joined with the list.
            return self._is_for_microbatches(path) and not path.is_in_a_list

        def find() -> dict[Path, Variable]:
            return {path: variable for path, variable in self._find().items() if is_wanted(path)}

        return VariableMap(find)

    def changes(self, since: OutsideSnapshot) -> dict[Path, object]:
        """Returns the new values of the places that microbatches change, other than lists. It may sync."""
        found = {}
        for path, saved, variable in since.entries():
            value = variable.get()
            is_joined_elsewhere = type(value) is list or isinstance(saved, SavedGenerator)
            if self._is_for_microbatches(path) and not is_joined_elsewhere and saved.has_changed(value):
                found[path] = value
        return found

    def lists(self) -> dict[Path, list[object]]:
        """What microbatches append to these is joined as the model's outputs are."""
        return {path: value for path, value in self.as_attributes().items() if type(value) is list}

    def values(self, paths: Container[Path]) -> dict[Path, object]:
        return {path: variable.get() for path, variable in self._find().items() if path in paths}

    def _of_step(self) -> Sequence[object]:
        return self._batch.of_step

    def _find(self) -> dict[Path, Variable]:
        return self.places.find(self._batch.of_step)

    def _check_what_is_left(self, undo: ExitStack) -> set[Path]:
        """Returns the changed places that `rewind` leaves. A run must not read one that it could not undo."""
        left: set[Path] = set()
        if self._batch.start is None:
            return left
        for path, saved, variable in self._batch.start.changes():
            if not self._is_rewound(path):
                left.add(path)
            elif isinstance(saved, SavedArrays) and not saved.has_copies:
                if saved.has_been_written_to():
                    refuse(f"{path} was changed in place, and is too large to be copied")
                saved.forbid_reading(variable, undo)
        return left

    def _is_rewound(self, path: Path, value: object = None) -> bool:
        """Returns whether the place goes back before each further run of the batch."""
        return _holds_a_graph(value) or (path in self._moving and self._is_watched(path))

    def _is_watched(self, path: Path, value: object = None) -> bool:
        """Returns whether a probe, a microbatch or a recomputed block must leave it as one pass would."""
        if self.puts_back_all or _holds_a_graph(value):
            return True
        arrays = self._moving_arrays.get(path[:-1])
        return arrays is not None and (path in arrays or path.name not in self.names_in_tests)

    def _is_for_microbatches(self, path: Path) -> bool:
        return self._is_watched(path) and path not in self._changed_by_zero_grad
