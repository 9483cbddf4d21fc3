"""Takes all ranks' bookmarks for a checkpoint."""

from collections.abc import Callable
from functools import partial

from keepstep._data.bookmark import Bookmark
from keepstep._data.ranks import Ranks
from keepstep._data.recorder import Recorder
from keepstep._data.source import Progress
from keepstep._report import warn

# This is each rank's bookmark as text, or a function that makes that list if a checkpoint is written.
Bookmarks = list[str] | Callable[[], list[str]]


def gather_bookmarks(
    recorder: Recorder, step: int, progress: Progress, ranks: Ranks, is_needed: bool
) -> Bookmarks | None:
    """Collective. Unless the result `is_needed`, perhaps no save follows, so a failure is not told."""
    try:
        bookmark = recorder.bookmark(step, progress)
        if not is_needed and ranks.size == 1:
            # No peer has to get it now, and a loader's state can be slow to encode.
            return partial(_encode_alone, bookmark)
        own = bookmark.encode()
    except Exception as error:
        # A loader's state must not cost the checkpoint.
        own = ""
        if is_needed:
            _warn_of_unsaved(error)
    try:
        return ranks.gather(own)
    except RuntimeError:
        # The groups are closed, and the weights matter more.
        return None


def own_bookmark(recorder: Recorder, step: int, progress: Progress) -> str:
    """Returns this rank's bookmark as text, with no exchange."""
    try:
        return recorder.bookmark(step, progress).encode()
    except Exception as error:
        _warn_of_unsaved(error)
        return ""


def _encode_alone(bookmark: Bookmark) -> list[str]:
    try:
        return [bookmark.encode()]
    except Exception as error:
        _warn_of_unsaved(error)
        return [""]


def _warn_of_unsaved(error: Exception) -> None:
    warn(f"ExactResume cannot save this rank's place in the data: {error!r}")
