"""ExactResume: a resumed run goes on with each rank's own random state, at its own place in the epoch.

The work is done in `_data`. The guard only gives it a place in the session, and in the checkpoint.
"""

from keepstep._data.resume import Resume
from keepstep._distributed import GroupCoordinator
from keepstep._guards import entry
from keepstep._guards.base import Checkpoint, Guard
from keepstep._step import Result


class ExactResume(Guard):
    part = "bookmarks"

    def set_up(self) -> None:
        self.resume = Resume(self.host, self.options.same_data)

    def connected(self, coordinator: GroupCoordinator) -> None:
        self.resume.ranks.coordinator = coordinator
        coordinator.cleanup.callback(self._disconnected)

    def _disconnected(self) -> None:
        self.resume.ranks.coordinator = None

    def after_batch(self, result: Result) -> None:
        if self.resume.recorder is not None:
            self.resume.recorder.note_trained()

    def save(self, checkpoint: Checkpoint | None) -> list[str] | entry.Deferred | None:
        """Where it may not communicate, it has only the bookmarks that an Epoch has taken beforehand."""
        if checkpoint is not None and checkpoint.has_position:
            self.resume.take_bookmarks()
        bookmarks = self.resume.taken
        self.resume.taken = None
        if callable(bookmarks):
            return entry.Deferred(bookmarks)
        return bookmarks

    def is_whole(self, state: object, checkpoint: Checkpoint) -> bool:
        return isinstance(state, list) and all(isinstance(each, str) for each in state)

    def load(self, state: object, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None and not checkpoint.has_position:
            return
        assert state is None or isinstance(state, list)
        self.resume.load(state, is_resuming=checkpoint is not None)
