"""One rank's place in its data, and its random state, as a checkpoint keeps them."""

import base64
import io
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

ITER = 0  # among the numbers of the fetches, which begin at 1

# A bookmark may unpack to this many bytes, or to this multiple of its stored size if that is more.
_UNPACKED_BYTES = 2**26
_UNPACKED_RATIO = 16


class TooLargeError(ValueError):
    """A bookmark unpacks to more than the limit."""

    def __init__(self) -> None:
        super().__init__(
            f"unpacks to more than {_UNPACKED_BYTES // 2**20} MiB, and to more than {_UNPACKED_RATIO} times "
            "its stored size"
        )


def _limit_for(packed: bytes) -> int:
    return max(_UNPACKED_BYTES, _UNPACKED_RATIO * len(packed))


class Bookmark(NamedTuple):
    step: int
    layout: list[Any]  # of the job and its loaders
    done: int  # batches of the epoch that were trained on
    is_exhausted: bool
    random: list[Any]  # to go on with
    before_fetch: dict[int, list[Any]]  # the random states that decide the epoch's order and its next batch
    at_start: list[Any]  # the loaders' surroundings
    at_end: list[Any]
    digest: int | None  # of the last batch that is done
    loader_states: tuple[int, list[Any]] | None  # of stateful loaders, after so many fetches
    looks_ahead: bool
    notes: dict[str, Any]  # the adapter's
    prefix: Sequence[int] | None = None  # the fields of a Prefix, if digests of the batches were taken
    ahead: Sequence[Any] = ()  # the batches that the loader states are past, but which are not done

    def encode(self) -> str:
        """As text, which every trainer's checkpoint can hold, and every loader of it can read."""
        buffer = io.BytesIO()
        torch.save(self._asdict(), buffer)
        unpacked = buffer.getvalue()
        packed = zlib.compress(unpacked, 1)
        if len(unpacked) > _limit_for(packed):
            # Without compression it is within the limit, whatever its size.
            packed = zlib.compress(unpacked, 0)
        return base64.b64encode(packed).decode()

    @classmethod
    def decode(cls, text: str) -> "Bookmark":
        packed = base64.b64decode(text)
        limit = _limit_for(packed)
        unpacked = zlib.decompressobj().decompress(packed, limit + 1)
        if len(unpacked) > limit:
            raise TooLargeError
        # What torch saves is a zip file, whose records could be compressed in their turn.
        with zipfile.ZipFile(io.BytesIO(unpacked)) as archive:
            if sum(record.file_size for record in archive.infolist()) > limit:
                raise TooLargeError
        return cls(**torch.load(io.BytesIO(unpacked), map_location="cpu", weights_only=True))
