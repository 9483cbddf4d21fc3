"""A rank's latest collectives as plain bytes, which a neighbour can read while this rank holds the GIL.

The buffer starts with the number of the current attempt. Entries follow, and wrap around at its end. No lock
protects a reader on another rank, so each entry carries a checksum.
"""

import pickle
import struct
import zlib
from collections.abc import Iterator

from keepstep._distributed.log.collectives import Collective

JOURNAL_BYTES = 2**18
_ATTEMPT = struct.Struct("<Q")
# An entry starts with the collective's number, a checksum of that number and the data, and the data's length.
_HEADER = struct.Struct("<QQI")


class Entry:
    """A collective without its number. It is serialized once, so that each write is only a copy."""

    def __init__(self, collective: Collective) -> None:
        self.data = pickle.dumps(collective)
        self.crc = zlib.crc32(self.data)
        self.format = struct.Struct(f"{_HEADER.format}{len(self.data)}s")


class Journal:
    """The writing end. Its `memory` is exposed to the neighbours."""

    def __init__(self) -> None:
        self.memory = bytearray(JOURNAL_BYTES)
        self._end = _ATTEMPT.size

    def begin(self, attempt: int) -> None:
        _ATTEMPT.pack_into(self.memory, 0, attempt)
        self._end = _ATTEMPT.size

    def write(self, entry: Entry, number: int) -> None:
        size = entry.format.size
        start = self._end
        if start + size > JOURNAL_BYTES:
            start = _ATTEMPT.size
            if start + size > JOURNAL_BYTES:
                return
        entry.format.pack_into(self.memory, start, number, number ^ entry.crc, len(entry.data), entry.data)
        self._end = start + size


def read(memory: bytearray, attempt: int) -> Iterator[Collective]:
    """The collectives in a copy of a neighbour's journal, up to the first that is partly overwritten.

    An intact entry that is left from earlier is harmless, since that collective was issued too.
    """
    if _ATTEMPT.unpack_from(memory) != (attempt,):
        # The neighbour is not in this attempt. It may be saving a checkpoint, and must be sent no zeros.
        return
    start = _ATTEMPT.size
    while start + _HEADER.size < len(memory):
        number, checksum, length = _HEADER.unpack_from(memory, start)
        start += _HEADER.size
        data = memory[start : start + length]
        start += length
        if not length or zlib.crc32(data) != number ^ checksum:
            return
        yield pickle.loads(data)._replace(number=number)
