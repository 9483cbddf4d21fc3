"""Starts the watch over a script's own code with its process group, and tells it of every way out.

No `with` block surrounds the script. So a rank's end is seen in `destroy_process_group`, in the hook for
uncaught exceptions, among the exit handlers, and in `os._exit`.
"""

import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import TracebackType

from keepstep._config import declared_guards, requests_from_environment, winning
from keepstep._guards.hang_report.own_loop import OwnLoopWatch
from keepstep._patching import wrapped

_ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], object]

# A process that has imported one of these is likely to start a job of its own, which lists all of its guards.
_TRAINERS = ("composer", "keepstep.loop", "lightning", "pytorch_lightning", "transformers")


class _Rank:
    """A process, for as long as it is in one default group."""

    def __init__(self, watch: OwnLoopWatch) -> None:
        self._watch = watch
        # A forked child, such as a loader's worker, inherits the hooks and is no rank.
        self._process = os.getpid()
        self._hooks = ExitStack()
        self._hooks.enter_context(wrapped(os, "_exit", self._exit_at_once))
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has started.
        at_exit = multiprocessing.util.Finalize(None, self.leave, ("has exited",), exitpriority=0)
        self._hooks.callback(at_exit.cancel)
        # It stays after the group is gone, because `finally: destroy_process_group()` comes before it.
        self._show_exception: _ExceptHook = sys.excepthook
        sys.excepthook = self._on_uncaught

    def leave(self, how: str, waits_for_device: bool = False) -> None:
        if os.getpid() != self._process:
            return
        self._hooks.close()
        self._watch.leave(how, _exception_under_way(), waits_for_device)

    def _exit_at_once(self, exit_at_once: Callable[[int], object], status: int) -> None:
        # Any other status fails the job, and whoever gives it must not be kept waiting.
        if status == 0:
            self.leave("has exited")
        exit_at_once(status)

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if os.getpid() != self._process:
            self._show_exception(kind, error, traceback)
            return
        self._watch.fail(error, lambda shown: self._show_exception(type(shown), shown, traceback))


def _exception_under_way() -> BaseException | None:
    # Python keeps an uncaught exception in `last_value`, also if the script has set a hook of its own.
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):
        # `torch.multiprocessing.spawn` catches a rank's exception and exits in the handler, as scripts do.
        return error.__context__
    return error


_current: list[_Rank] = []


def after_init_process_group() -> None:
    """Collective."""
    if _current:
        # The last group was aborted, and never destroyed.
        _current.pop().leave("has made a new process group")
    request = winning(requests_from_environment(declared_guards())).get("HangReport")
    # Only the main thread is sure to live as long as the group does.
    if (
        request is None
        or request.options is None
        or threading.current_thread() is not threading.main_thread()
    ):
        return
    watch = OwnLoopWatch(request.options["report_dir"], request.options["slow_after"])
    if not watch.start():
        return
    _current.append(_Rank(watch))
    if sys.modules.keys().isdisjoint(_TRAINERS):
        watch.announce()


def before_destroy_process_group() -> None:
    if _current:
        _current.pop().leave("has called destroy_process_group", waits_for_device=True)
