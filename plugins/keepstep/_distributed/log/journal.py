"""A rank's latest collectives as plain bytes, which a neighbour can read while this rank holds the GIL."""

import pickle
import struct
import zlib
from collections.abc import Iterator

from keepstep._distributed.log.progress import Collective

JOURNAL_BYTES = 2**18
_ATTEMPT = struct.Struct("<Q")
_HEADER = struct.Struct("<QQI")  # the collective's number, a check of it and the entry, the entry's length


class Entry:
    """A collective but for its number."""

    def __init__(self, collective: Collective) -> None:
        self.data = pickle.dumps(collective)
        self.check, self.format = zlib.crc32(self.data), struct.Struct(f"{_HEADER.format}{len(self.data)}s")


class Journal:
    def __init__(self) -> None:
        self.memory, self._end = bytearray(JOURNAL_BYTES), _ATTEMPT.size

    def begin(self, attempt: int) -> None:
        _ATTEMPT.pack_into(self.memory, 0, attempt)
        self._end = _ATTEMPT.size

    def write(self, entry: Entry, number: int) -> None:
        size = entry.format.size
        start = self._end if self._end + size <= JOURNAL_BYTES else _ATTEMPT.size
        if start + size <= JOURNAL_BYTES:
            entry.format.pack_into(
                self.memory, start, number, number ^ entry.check, len(entry.data), entry.data
            )
            self._end = start + size


def read(memory: bytearray, attempt: int) -> Iterator[Collective]:
    """Up to the first entry that is partly overwritten. One that is left from earlier is still true.

    Nothing if the rank has not begun that attempt: it may be saving a checkpoint, and must get no zeros.
    """
    start = _ATTEMPT.size if _ATTEMPT.unpack_from(memory) == (attempt,) else len(memory)
    while (body := start + _HEADER.size) < len(memory):
        number, check, length = _HEADER.unpack_from(memory, start)
        data, start = memory[body : body + length], body + length
        if not length or zlib.crc32(data) != number ^ check:
            return
        yield pickle.loads(data)._replace(number=number)
