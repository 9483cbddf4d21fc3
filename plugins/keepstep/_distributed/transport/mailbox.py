"""Messages between ranks through the c10d store, which works while their main threads are blocked.

A healthy run sends none. A message goes to all ranks at once, as the next in a numbered series of keys that
every listener waits for. Answers are merged up a tree of keys, at each node by the rank that comes last. So
no rank waits for another, and one that is stuck or dead hides nobody's answer but its own.
"""

import contextlib
import io
import itertools
import math
import pickle
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import reduce
from typing import Any, Generic, NamedTuple, TypeVar

from keepstep._distributed.c10d.stores import Store, new_client
from keepstep._errors import RankFailedError
from keepstep._report import logger

ContentT = TypeVar("ContentT")
AnswerT = TypeVar("AnswerT")

_FOREVER = timedelta(days=365)
_RADIX = 8
# The store serves one request at a time, so a question to more ranks is given more time.
_SECONDS_FOR_A_RANK = 5e-4
_GIVE_UP_CHECK_SECONDS = 0.5
_FLAG_POLL_SECONDS = 0.02


class Question(NamedTuple):
    """Tells where the answer to a message goes."""

    topic: str
    key: str  # It is empty if no answer is wanted.


@dataclass(frozen=True)
class Topic(Generic[ContentT, AnswerT]):
    """One kind of message, as `Mailbox.subscribe` describes it."""

    name: str
    handle: Callable[[Question, ContentT], AnswerT | None]
    merge: Callable[[AnswerT, AnswerT], AnswerT]


@dataclass(frozen=True)
class Answers(Generic[AnswerT]):
    merged: AnswerT | None  # It is None if no rank has answered.
    silent: list[int]  # These ranks have not answered.


def _keep_one(one: AnswerT, _: AnswerT) -> AnswerT:
    return one


def _never() -> bool:
    return False


def _pack(value: object) -> bytes:
    # A set of ranks is a long, regular bit mask, which compresses well.
    return zlib.compress(pickle.dumps(value))


def _unpack(data: bytes) -> Any:
    return pickle.loads(zlib.decompress(data))


class Mailbox:
    """One rank's end. Its methods raise the store's RuntimeError once the store is gone."""

    def __init__(self, store: Store, name: str, rank: int, world: int) -> None:
        self.name = name
        self.rank = rank
        self.world = world
        self.topics: dict[str, Topic[Any, Any]] = {}
        self.has_lost_store = False
        self._outgoing = new_client(store)
        self._incoming = new_client(store)
        self._question_numbers = itertools.count()
        self._unread = 0  # This is the number of the next message.
        # These are the numbers of nodes on each level of the tree of answers, from the ranks up.
        self._widths = [world]
        while self._widths[-1] > 1:
            self._widths.append(math.ceil(self._widths[-1] / _RADIX))
        self._changed = threading.Condition()  # The listener notifies it after each message.
        self.is_listening = True
        self._is_closing = False
        self._listener = threading.Thread(target=self._listen, name="keepstep-mailbox", daemon=True)

    def subscribe(
        self,
        name: str,
        handle: Callable[[Question, ContentT], AnswerT | None],
        merge: Callable[[AnswerT, AnswerT], AnswerT] = _keep_one,
    ) -> Topic[ContentT, AnswerT]:
        """Has the listener call `handle` for each message of this name, the rank's own included.

        `handle` returns the rank's answer, or None if it has none or will call `answer` later. `merge` must
        accept the answers in any order.
        """
        topic = Topic(name, handle, merge)
        self.topics[name] = topic
        return topic

    def open(self) -> None:
        """Starts the listener, which drops any message that has no subscriber yet."""
        self._listener.start()

    def close(self) -> None:
        """Ends every rank's listener, so call it only once all ranks have finished or know why they stop."""
        self._is_closing = True
        if not self._listener.is_alive():
            return
        # If another message takes this key first, that wakes the listener too. So does the loss of the store.
        with contextlib.suppress(RuntimeError):
            self._outgoing.compare_set(f"{self.name}/{self._unread}", "", _pack(None))
        self._listener.join(10)

    def stop_listening(self) -> None:
        """A handler calls it to make its message the last that this rank hears. It still answers that."""
        self._is_closing = True

    def set_flag(self, name: str) -> None:
        self._outgoing.add(f"{self.name}/flags/{name}", 1)

    def wait_for_flag(self, name: str, seconds: float) -> None:
        """It polls, because torch logs a wait of the store that times out."""
        deadline = time.monotonic() + seconds
        while not self._outgoing.check([f"{self.name}/flags/{name}"]) and time.monotonic() < deadline:
            time.sleep(_FLAG_POLL_SECONDS)

    def is_first(self, task: str) -> bool:
        """Elects one rank for a task: of all calls with the same `task`, exactly one returns True."""
        return self._outgoing.add(f"{self.name}/first/{task}", 1) == 1

    def send_all(self, topic: Topic[ContentT, AnswerT], content: ContentT) -> None:
        """Sends a message to all ranks, and does not wait. All listeners get messages in the same order."""
        self._publish(Question(topic.name, ""), content)

    def _publish(self, question: Question, content: object) -> None:
        # The rank makes the message unique, so that the comparison below tells whose message has won a key.
        message = _pack((question.topic, question.key, content, self.rank))
        for number in itertools.count(self._unread):
            if self._outgoing.compare_set(f"{self.name}/{number}", "", message) == message:
                return

    def ask(
        self,
        topic: Topic[ContentT, AnswerT],
        content: ContentT,
        seconds: float,
        give_up: Callable[[], bool] = _never,
    ) -> Answers[AnswerT]:
        """Sends a message to all ranks, and waits until all have answered, time is up, or `give_up` is true.

        One rank calls it, on any thread but the listener. It raises if some rank's handler has raised.
        """
        question = Question(topic.name, f"{self.name}/answers/{self.rank}/{next(self._question_numbers)}")
        self._publish(question, content)
        top_level = len(self._widths)
        top_key = f"{question.key}/{top_level}/0"
        seconds += self.world * _SECONDS_FOR_A_RANK
        self.wait(lambda: self._outgoing.check([top_key]), seconds, give_up)

        values, silent = self._collect(question, top_level, 0)
        if not values:
            return Answers(None, silent)
        merged = self._merge(question, values)
        if isinstance(merged, RankFailedError):
            raise merged
        return Answers(merged, silent)

    def answer(self, question: Question, value: object) -> None:
        """Leaves this rank's answer at its node, and carries on upwards from each node that it completes."""
        store = self._outgoing
        position = self.rank
        for level, width in enumerate(self._widths, 1):
            node = position // _RADIX
            key = f"{question.key}/{level}/{node}"
            store.append(key, pickle.dumps((position, _pack(value))))
            if level > 1:
                completed_key = f"{question.key}/{level - 1}/{position}"
                store.delete_key(completed_key)
                store.delete_key(f"{completed_key}/count")
            if width == 1:
                return
            expected = min(_RADIX, width - node * _RADIX)
            if store.add(f"{key}/count", 1) < expected:
                return
            value = self._merge(question, list(self._read_node(key).values()))
            position = node

    def _read_node(self, key: str) -> dict[int, object]:
        """The values that have come to a node, by their positions on the level below."""
        data = self._outgoing.compare_set(key, "", "")  # `get` would wait for a key that is not there.
        stream = io.BytesIO(data)
        values = {}
        while stream.tell() < len(data):
            position, packed = pickle.load(stream)
            values[position] = _unpack(packed)
        return values

    def _collect(self, question: Question, level: int, node: int) -> tuple[list[object], list[int]]:
        """The values at a node and those that are held up beneath it, and the silent ranks beneath it."""
        arrived = self._read_node(f"{question.key}/{level}/{node}")
        values = list(arrived.values())
        silent = []
        for position in range(node * _RADIX, min((node + 1) * _RADIX, self._widths[level - 1])):
            if position in arrived:
                continue
            if level == 1:
                silent.append(position)
            else:
                values_below, silent_below = self._collect(question, level - 1, position)
                values += values_below
                silent += silent_below
        return values, silent

    def _merge(self, question: Question, values: list[object]) -> Any:
        """Merges answers. The error of a handler that has failed takes the place of them all."""
        for value in values:
            if isinstance(value, RankFailedError):
                return value
        return reduce(self.topics[question.topic].merge, values)

    def wait(self, is_done: Callable[[], bool], seconds: float, give_up: Callable[[], bool] = _never) -> bool:
        """Waits for a condition that a message may bring about, and returns whether it holds.

        The wait also ends when time is up, when the listener has ended, or when `give_up` is true, which is
        called twice a second.
        """
        began = time.monotonic()
        last_check = began
        while True:
            with self._changed:
                if is_done():
                    return True
                now = time.monotonic()
                if not self.is_listening or now > began + seconds:
                    return False
                # Answers notify nobody, so this polls too, ever less often.
                self._changed.wait(min(0.001 + (now - began) / 4, 0.1))
            if now > last_check + _GIVE_UP_CHECK_SECONDS:
                if give_up():
                    return is_done()
                last_check = now

    def receive(self) -> bool:
        """Waits for the next message, and handles it. Returns False once the mailbox is closed."""
        key = f"{self.name}/{self._unread}"
        self._incoming.wait([key], _FOREVER)
        message = _unpack(self._incoming.get(key))
        self._unread += 1
        if message is None or self._is_closing:
            return False
        topic, answer_key, content, _ = message
        if topic in self.topics:
            question = Question(topic, answer_key)
            answer = self._handle(question, content)
            if answer_key and answer is not None:
                self.answer(question, answer)
        return True

    def _handle(self, question: Question, content: object) -> object:
        try:
            return self.topics[question.topic].handle(question, content)
        except Exception as error:
            # The error becomes the answer, because silence would leave the asker waiting.
            logger.debug("keepstep: cannot handle %r", question.topic, exc_info=True)
            return RankFailedError(f"keepstep failed on rank {self.rank}, in {question.topic!r}: {error!r}")

    def _listen(self) -> None:
        while self.is_listening:
            try:
                is_open = self.receive() and not self._is_closing
            except RuntimeError:
                is_open = False
                self.has_lost_store = True
            with self._changed:
                self.is_listening = is_open
                self._changed.notify_all()
