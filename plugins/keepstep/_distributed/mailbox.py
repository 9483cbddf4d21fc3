"""Messages between ranks through the c10d store, which works while their main threads are blocked.

A healthy run sends none. Each message costs five store operations, whatever the number of ranks.
"""

import contextlib
import itertools
import pickle
import threading
import time
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from keepstep._errors import RankFailedError
from keepstep._report import logger

# Returns the answer, or NO_ANSWER. Takes the sender, the question's number and the content.
Handler = Callable[[int, int, Any], Any]
GiveUp = Callable[[Iterable[int]], object]  # is shown the ranks that have yet to answer
NO_ANSWER = object()
_FOREVER = timedelta(days=365)


def _connect(store: Any) -> Any:
    """A client runs one call at a time, so a blocking wait needs a connection of its own."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        return TCPStore(store.host, store.port, timeout=timedelta(seconds=60), wait_for_workers=False)
    return store


class Mailbox:
    def __init__(self, store: Any, name: str, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.handlers: dict[str, Handler] = {"answer": self._on_answer}
        self.changed = threading.Condition()  # notified after each message
        self.is_cut_off = False
        self.name = name
        self._outgoing, self._incoming = _connect(store), _connect(store)
        self._questions = itertools.count(1)
        self._answers: dict[int, dict[int, Any]] = {}
        self._listener = threading.Thread(target=self._listen, name="keepstep-mailbox", daemon=True)
        self._listener.start()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # with the store gone, the listener has ended anyway
            if self._listener.is_alive():
                self.send(self.rank, "close")
        self._listener.join(10)

    def is_first(self, deed: str) -> bool:
        """True on exactly one of the ranks that ask."""
        return bool(self._outgoing.add(f"{self.name}/first/{deed}", 1) == 1)

    def send(self, rank: int, topic: str, content: Any = None, question: int = 0) -> None:
        number = self._outgoing.add(f"{self.name}/{rank}", 1)
        message = pickle.dumps((topic, self.rank, question, content))
        self._outgoing.set(f"{self.name}/{rank}/{number}", message)

    def send_all(self, topic: str, content: Any = None, question: int = 0) -> None:
        for rank in reversed(range(self.world)):  # rank 0 last: once it exits, the store may go with it
            self.send(rank, topic, content, question)

    def answer(self, rank: int, question: int, content: Any) -> None:
        self.send(rank, "answer", content, question)

    def ask(self, topic: str, content: Any, seconds: float, give_up: GiveUp) -> dict[int, Any]:
        """Every rank's answer, or those that came in time."""
        question = next(self._questions)
        answers = self._answers[question] = {}
        try:
            self.send_all(topic, content, question)
            everyone = set(range(self.world))
            self.wait(lambda: len(answers) == self.world, seconds, lambda: give_up(everyone - set(answers)))
        finally:
            with self.changed:
                del self._answers[question]
        for answer in answers.values():
            if isinstance(answer, RankFailedError):
                raise answer
        return answers

    def wait(self, is_done: Callable[[], object], seconds: float, give_up: Callable[[], Any] = bool) -> bool:
        end = time.monotonic() + seconds
        while True:
            with self.changed:
                self.changed.wait_for(lambda: is_done() or self.is_cut_off, min(0.5, seconds))
                if is_done():
                    return True
            if self.is_cut_off or time.monotonic() > end or give_up():
                return False

    def _on_answer(self, sender: int, question: int, content: Any) -> Any:
        with self.changed:
            self._answers.get(question, {})[sender] = content
        return NO_ANSWER

    def _handle(self, topic: str, sender: int, question: int, content: Any) -> Any:
        try:
            return self.handlers[topic](sender, question, content) if topic in self.handlers else NO_ANSWER
        except Exception as error:  # silence would leave the asker waiting
            logger.debug("keepstep: cannot handle %r", topic, exc_info=True)
            return RankFailedError(f"keepstep failed on rank {self.rank}, in {topic!r}: {error!r}")

    def _listen(self) -> None:
        try:
            for number in itertools.count(1):
                key = f"{self.name}/{self.rank}/{number}"
                self._incoming.wait([key], _FOREVER)
                topic, sender, question, content = pickle.loads(self._incoming.get(key))
                self._incoming.delete_key(key)
                if topic == "close":
                    return
                answer = self._handle(topic, sender, question, content)
                if question and answer is not NO_ANSWER:
                    self.answer(sender, question, answer)
                with self.changed:
                    self.changed.notify_all()
        except RuntimeError:  # the store is gone
            with self.changed:
                self.is_cut_off = True
                self.changed.notify_all()
