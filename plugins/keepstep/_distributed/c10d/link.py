"""A connection to one other rank, made of a gloo group of two. No send waits for the peer."""

import contextlib
import os
from collections import deque
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore  # type: ignore[attr-defined]

from keepstep._distributed.c10d import groups

_MESSAGE, _OVERFLOW, _PULSE, _EXPOSED = range(4)  # tags
_FIRST_BYTES, _LENGTH_BYTES = 512, 4
_LAZY = "TORCH_GLOO_LAZY_INIT"
_READS = 32  # that a peer can make of exposed memory before this rank's interpreter has to run again


def start_gloo(timeout: timedelta, **where: str) -> Any:
    """Options that give all links one listening socket and one thread. Raises if gloo cannot listen there.

    `where` is an `interface` or a `hostname`. Without either, gloo chooses as for any group.
    """
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    lazy = os.environ.pop(_LAZY, None)  # a lazy link connects in its first receive, with no timeout
    try:
        if where:
            options._devices = [gloo.create_device(**where)]
        else:
            options._devices = gloo(HashStore(), 0, 1, timeout).options._devices[:1]
    finally:
        os.environ.update({} if lazy is None else {_LAZY: lazy})
    options._threads, options._timeout = 1, timeout
    return options


class Link:
    """gloo moves the bytes when both ends have posted, on a thread that needs no GIL.

    A send's memory must outlive that moment, so each kind of message keeps its latest sends.
    """

    def __init__(self, store: Any, rank: int, peer: int, options: Any, timeout: timedelta) -> None:
        """Returns once the peer has made its end."""
        prefixed: Any = PrefixStore(f"{min(rank, peer)}-{max(rank, peer)}", store)
        self._gloo: Any = dist.ProcessGroupGloo(prefixed, int(rank > peer), 2, options)
        self._peer, self._timeout = int(peer > rank), timeout
        self._messages, self._pulses = deque[Any](maxlen=8), deque[Any](maxlen=4)
        self._offers = deque[Any](maxlen=_READS)
        self._inbox, self._pulse_inbox = bytearray(_FIRST_BYTES), bytearray(_FIRST_BYTES)
        self._arrival: Any = None
        self._pulse_arrival: Any = None
        self._listen()

    def _post(self, operation: Any, memory: bytearray, tag: int) -> Any:
        """Hidden from torch's profiler, which frees a record that gloo would end only after its cycle."""
        torch._C._autograd._enable_record_function(False)
        try:
            return operation([torch.frombuffer(memory, dtype=torch.uint8)], self._peer, tag)
        finally:
            torch._C._autograd._enable_record_function(True)

    def _listen(self) -> None:
        """Before this end sends, so that a peer that answers and then dies has not answered in vain."""
        self._arrival = self._post(self._gloo.recv, self._inbox, _MESSAGE)

    def send(self, data: bytes) -> None:
        framed = bytearray(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
        self._messages.append(self._post(self._gloo.send, framed[:_FIRST_BYTES], _MESSAGE))
        if len(framed) > _FIRST_BYTES:
            self._messages.append(self._post(self._gloo.send, framed[_FIRST_BYTES:], _OVERFLOW))

    def receive(self) -> bytearray:
        if self._arrival is None:
            self._listen()
        arrival, self._arrival = self._arrival, None
        arrival.wait(self._timeout)
        length = int.from_bytes(self._inbox[:_LENGTH_BYTES], "little")
        data = self._inbox[_LENGTH_BYTES : _LENGTH_BYTES + length]
        if len(data) < length:
            data += self._read(length - len(data), _OVERFLOW)
        with contextlib.suppress(RuntimeError):  # the message stands, although its sender has left since
            self._listen()
        return data

    def _read(self, length: int, tag: int) -> bytearray:
        self._post(self._gloo.recv, memory := bytearray(length), tag).wait(self._timeout)
        return memory

    def swap_pulse(self, own: bytes) -> bytes | None:
        """The peer's next pulse, if it has come. Only then is `own` sent, so the two ends keep pace."""
        theirs = None
        if self._pulse_arrival is not None:
            if not self._pulse_inbox[0]:
                return None
            self._pulse_arrival.wait(self._timeout)
            theirs, self._pulse_inbox[0] = bytes(self._pulse_inbox[1:]), 0
        self._pulse_arrival = self._post(self._gloo.recv, self._pulse_inbox, _PULSE)
        self._pulses.append(self._post(self._gloo.send, bytearray(b"\1" + own), _PULSE))
        return theirs

    def expose(self, memory: bytearray, reads: int = _READS) -> None:
        """Lets the peer read the memory, as it then is, so many more times."""
        self._offers.extend(self._post(self._gloo.send, memory, _EXPOSED) for _ in range(reads))

    @staticmethod
    def may_read(earlier_reads: int) -> bool:
        return earlier_reads < _READS

    def read_exposed(self, length: int) -> bytearray:
        return self._read(length, _EXPOSED)

    def is_gone(self) -> bool:
        """True of a dead peer, never of a busy one."""
        return groups.is_closed(self._gloo, self._peer)

    def abort(self) -> None:
        """Releases a thread that waits on the link, at either end."""
        groups.close_gloo(self._gloo)
