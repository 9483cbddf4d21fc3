"""A connection to one other rank, made of a gloo group of two. No send waits for the peer."""

import contextlib
import os
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.stores import HashStore, PrefixStore, Store

# gloo matches a send with a receive by its tag, so each kind of traffic has its own.
_MESSAGE_TAG = 0
_OVERFLOW_TAG = 1
_HEARTBEAT_TAG = 2
_EXPOSED_TAG = 3

# A receive is posted before the message's length is known. What does not fit in it follows as an overflow.
_INBOX_BYTES = 512
_LENGTH_BYTES = 4
_LAZY_VARIABLE = "TORCH_GLOO_LAZY_INIT"
# A peer can read exposed memory this often before this rank's interpreter has to offer it again.
EXPOSED_READS = 32


class _Work(Protocol):
    def wait(self, timeout: timedelta, /) -> object: ...


def start_gloo(timeout: timedelta, **where: str) -> object:
    """Returns gloo's options for `Link`, which give all links one listening socket and one thread.

    `where` is an `interface` or a `hostname`. Without either, gloo chooses as it does for any group. It
    raises if it cannot listen there.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    # A lazy link would connect in its first receive, with no timeout.
    lazy = os.environ.pop(_LAZY_VARIABLE, None)
    try:
        if where:
            options._devices = [gloo.create_device(**where)]
        else:
            options._devices = gloo(HashStore(), 0, 1, timeout).options._devices[:1]
    finally:
        if lazy is not None:
            os.environ[_LAZY_VARIABLE] = lazy
    options._threads = 1
    options._timeout = timeout
    return options


class Link:
    """Carries messages for the main thread, heartbeats for the watchdog, and reads of exposed memory.

    gloo moves the bytes once both ends have posted, on a thread that needs no GIL. The memory of a send must
    live until then, so the link keeps the latest sends of each kind.
    """

    def __init__(self, store: Store, rank: int, peer: int, options: object, timeout: timedelta) -> None:
        """Returns once the peer has made its end."""
        gloo: Any = dist.ProcessGroupGloo
        own_store = PrefixStore(f"{min(rank, peer)}-{max(rank, peer)}", store)
        self._gloo = gloo(own_store, int(rank > peer), 2, options)
        self._peer = int(peer > rank)
        self._timeout = timeout
        self._sent_messages: deque[_Work] = deque(maxlen=8)
        self._sent_heartbeats: deque[_Work] = deque(maxlen=4)
        self._offered_reads: deque[_Work] = deque(maxlen=EXPOSED_READS)
        self._inbox = bytearray(_INBOX_BYTES)
        self._heartbeat_inbox = bytearray(_INBOX_BYTES)
        self._heartbeat_arrival: _Work | None = None
        self._arrival: _Work | None = self._listen()

    def _post(
        self, operation: Callable[[list[Tensor], int, int], _Work], memory: bytearray, tag: int
    ) -> _Work:
        # Torch's profiler must not see this: at the end of its cycle it frees a record that gloo still uses.
        torch._C._autograd._enable_record_function(False)
        try:
            return operation([torch.frombuffer(memory, dtype=torch.uint8)], self._peer, tag)
        finally:
            torch._C._autograd._enable_record_function(True)

    def _listen(self) -> _Work:
        """Posts the next receive early, so that an answer arrives even if its sender dies right after it."""
        return self._post(self._gloo.recv, self._inbox, _MESSAGE_TAG)

    def send(self, data: bytes | bytearray) -> None:
        framed = bytearray(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
        self._sent_messages.append(self._post(self._gloo.send, framed[:_INBOX_BYTES], _MESSAGE_TAG))
        if len(framed) > _INBOX_BYTES:
            self._sent_messages.append(self._post(self._gloo.send, framed[_INBOX_BYTES:], _OVERFLOW_TAG))

    def receive(self) -> bytearray:
        """Waits for the peer's next message. It raises gloo's error if the peer is lost or too late."""
        arrival = self._arrival
        self._arrival = None
        if arrival is None:
            arrival = self._listen()
        arrival.wait(self._timeout)
        length = int.from_bytes(self._inbox[:_LENGTH_BYTES], "little")
        data = self._inbox[_LENGTH_BYTES : _LENGTH_BYTES + length]
        if len(data) < length:
            data += self._read(length - len(data), _OVERFLOW_TAG)
        # The message counts even if its sender has left since.
        with contextlib.suppress(RuntimeError):
            self._arrival = self._listen()
        return data

    def _read(self, length: int, tag: int) -> bytearray:
        memory = bytearray(length)
        self._post(self._gloo.recv, memory, tag).wait(self._timeout)
        return memory

    def swap_heartbeat(self, own: bytes) -> bytes | None:
        """Returns the peer's next heartbeat if it has come. Only then is `own` sent, so both keep pace."""
        theirs = None
        if self._heartbeat_arrival is not None:
            # The first byte is set on arrival. Waiting with a short timeout would close the link.
            if not self._heartbeat_inbox[0]:
                return None
            self._heartbeat_arrival.wait(self._timeout)
            theirs = bytes(self._heartbeat_inbox[1:])
            self._heartbeat_inbox[0] = 0
        self._heartbeat_arrival = self._post(self._gloo.recv, self._heartbeat_inbox, _HEARTBEAT_TAG)
        self._sent_heartbeats.append(self._post(self._gloo.send, bytearray(b"\1" + own), _HEARTBEAT_TAG))
        return theirs

    def expose(self, memory: bytearray, reads: int = EXPOSED_READS) -> None:
        """Lets the peer read the memory so many more times. Each read sees it as it is at that moment."""
        for _ in range(reads):
            self._offered_reads.append(self._post(self._gloo.send, memory, _EXPOSED_TAG))

    def read_exposed(self, length: int) -> bytearray:
        """Reads what the peer has exposed. It blocks if the peer's offers are used up."""
        return self._read(length, _EXPOSED_TAG)

    def is_gone(self) -> bool:
        """This is true of a dead peer, and never of a busy one."""
        return groups.is_closed(self._gloo, self._peer)

    def abort(self) -> None:
        """Releases any thread that waits on the link, at either end."""
        groups.close_gloo(self._gloo)
