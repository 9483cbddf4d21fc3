"""Messages between ranks through the c10d store, which works while their main threads are blocked.

A healthy run sends none. A message goes to all ranks at once, as a key that every listener waits for.
Answers are merged up a tree, at each node by the rank that comes last. So no rank waits for another, and one
that is stuck or dead hides nobody's answer but its own.
"""

import contextlib
import io
import itertools
import pickle
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import reduce
from typing import Any, NamedTuple

from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from keepstep._errors import RankFailedError
from keepstep._report import logger

NO_ANSWER = object()
_FOREVER = timedelta(days=365)
_RADIX = 8
_SECONDS_FOR_A_RANK = 5e-4  # the store serves one request at a time


class Question(NamedTuple):
    topic: str
    key: str  # empty if no answer is wanted


class Topic(NamedTuple):
    handle: Callable[[Question, Any], Any]  # returns the answer, or NO_ANSWER
    merge: Callable[[Any, Any], Any] = lambda one, _: one  # in any order


class Answers(NamedTuple):
    merged: Any  # None if no rank has answered
    silent: list[int]


def _connect(store: Any) -> Any:
    """A client runs one call at a time, so a blocking wait needs a connection of its own."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        return TCPStore(store.host, store.port, timeout=timedelta(seconds=60), wait_for_workers=False)
    return store


def _pack(value: Any) -> bytes:
    return zlib.compress(pickle.dumps(value))  # a set of ranks is a long, regular bit mask


def _unpack(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


class Mailbox:
    def __init__(self, store: Any, name: str, rank: int, world: int) -> None:
        self.name, self.rank, self.world = name, rank, world
        self.topics: dict[str, Topic] = {}
        self.is_cut_off = False  # from the store
        self._changed = threading.Condition()  # notified after each message
        self._outgoing, self._incoming = _connect(store), _connect(store)
        self._questions, self._unread, self._is_closing = itertools.count(), 0, False
        self._widths = [world]  # of the tree's levels, from the ranks up
        while self._widths[-1] > 1:
            self._widths.append(-(-self._widths[-1] // _RADIX))
        self._is_listening = True
        self._listener = threading.Thread(target=self._listen, name="keepstep-mailbox", daemon=True)

    def open(self) -> None:
        """Once it has its topics."""
        self._listener.start()

    def close(self) -> None:
        """Ends every rank's listener. Call it when all have finished, or know why they stop."""
        self._is_closing = True
        with contextlib.suppress(RuntimeError):  # with the store gone, the listener has ended anyway
            if self._listener.is_alive():  # another message in that place wakes it too
                self._outgoing.compare_set(f"{self.name}/{self._unread}", "", _pack(None))
        if self._listener.is_alive():
            self._listener.join(10)

    def is_first(self, deed: str) -> bool:
        """True on exactly one of the ranks that ask."""
        return bool(self._outgoing.add(f"{self.name}/first/{deed}", 1) == 1)

    def send_all(self, topic: str, content: Any = None, key: str = "") -> None:
        message = _pack((topic, key, content, self.rank))
        for number in itertools.count(self._unread):
            if self._outgoing.compare_set(f"{self.name}/{number}", "", message) == message:
                return

    def ask(self, topic: str, content: Any, seconds: float, give_up: Callable[[], object] = bool) -> Answers:
        """Waits for every rank's answer, until the time is over or it should `give_up`."""
        question = Question(topic, f"{self.name}/answers/{self.rank}/{next(self._questions)}")
        self.send_all(topic, content, question.key)
        top = f"{question.key}/{len(self._widths)}/0"
        self.wait(lambda: self._outgoing.check([top]), seconds + self.world * _SECONDS_FOR_A_RANK, give_up)
        silent: list[int] = []
        parts = list(self._collect(question, len(self._widths), 0, silent))
        if isinstance(merged := self._merged(question, parts) if parts else None, RankFailedError):
            raise merged
        return Answers(merged, silent)

    def answer(self, question: Question, value: Any) -> None:
        place, store = self.rank, self._outgoing
        for level, width in enumerate(self._widths, 1):
            key = f"{question.key}/{level}/{place // _RADIX}"
            store.append(key, pickle.dumps((place, _pack(value))))
            if level > 1:
                for suffix in ("", "/count"):
                    store.delete_key(f"{question.key}/{level - 1}/{place}{suffix}")
            place //= _RADIX
            if width == 1 or store.add(f"{key}/count", 1) < min(_RADIX, width - place * _RADIX):
                return
            value = self._merged(question, list(self._read(key).values()))

    def _read(self, key: str) -> dict[int, Any]:
        """What has come to a node, by its place on the level below."""
        data = self._outgoing.compare_set(key, "", "")  # `get` would wait for a key that is not there
        stream, found = io.BytesIO(data), {}
        while stream.tell() < len(data):
            place, packed = pickle.load(stream)
            found[place] = _unpack(packed)
        return found

    def _collect(self, question: Question, level: int, node: int, silent: list[int]) -> Iterator[Any]:
        """The answers at a node, and beneath it those that a silent rank has held up."""
        found = self._read(f"{question.key}/{level}/{node}")
        yield from found.values()
        for place in range(node * _RADIX, min((node + 1) * _RADIX, self._widths[level - 1])):
            if place not in found and level == 1:
                silent.append(place)
            elif place not in found:
                yield from self._collect(question, level - 1, place, silent)

    def _merged(self, question: Question, values: list[Any]) -> Any:
        failures = (value for value in values if isinstance(value, RankFailedError))
        return next(failures, None) or reduce(self.topics[question.topic].merge, values)

    def wait(self, is_done: Callable[[], object], seconds: float, give_up: Callable[[], Any] = bool) -> bool:
        """Asks `give_up` twice a second."""
        began = checked = time.monotonic()
        while True:
            with self._changed:
                if is_done():
                    return True
                if not self._is_listening or (now := time.monotonic()) > began + seconds:
                    return False
                self._changed.wait(min(0.001 + (now - began) / 4, 0.1))
            if now > checked + 0.5:
                if give_up():
                    return bool(is_done())
                checked = now

    def _handle(self, question: Question, content: Any) -> Any:
        try:
            return self.topics[question.topic].handle(question, content)
        except Exception as error:  # silence would leave the asker waiting
            logger.debug("keepstep: cannot handle %r", question.topic, exc_info=True)
            return RankFailedError(f"keepstep failed on rank {self.rank}, in {question.topic!r}: {error!r}")

    def receive(self) -> bool:
        """Waits for a message, and handles it. False once the mailbox is closed."""
        self._incoming.wait([key := f"{self.name}/{self._unread}"], _FOREVER)
        message = _unpack(self._incoming.get(key))
        self._unread += 1
        if message is None or self._is_closing:
            return False
        question = Question(*message[:2])
        answer = self._handle(question, message[2]) if question.topic in self.topics else NO_ANSWER
        if question.key and answer is not NO_ANSWER:
            self.answer(question, answer)
        return True

    def _listen(self) -> None:
        while self._is_listening:
            try:
                is_open = self.receive() and not self._is_closing
            except RuntimeError:  # the store is gone
                is_open, self.is_cut_off = False, True
            with self._changed:
                self._is_listening = is_open
                self._changed.notify_all()
