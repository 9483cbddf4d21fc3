"""One rank's place in its data, and its random state, as a checkpoint keeps them."""

import base64
import io
import zipfile
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from keepstep._data.seeding import SeedSources

# Fetches are numbered from 1. This number stands for the call of `iter` before them.
OPENING = 0

# A bookmark may unpack to this many bytes, or to this multiple of its stored size if that is more.
_UNPACKED_BYTES = 2**26
_UNPACKED_RATIO = 16

StoredRandomState = list[object]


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
    """Checkpoints store the fields by name, in types that load with `weights_only`. Neither may change."""

    step: int
    layout: list[object]  # The kind of device, and then what `loaders.layout` says of each loader.
    done: int  # How many batches of the epoch were trained on.
    is_exhausted: bool  # Whether the loaders had run out after those.
    random: StoredRandomState  # The state with which training goes on.
    before_fetch: dict[int, StoredRandomState]  # The states that decide the order and the latest batches.
    at_start: list[SeedSources]
    at_end: list[SeedSources]
    digest: int | None  # It is taken of an excerpt of the last batch that is done.
    loader_states: tuple[int, list[object]] | None  # A count of fetches, and the loaders' states after them.
    looks_ahead: bool
    notes: dict[str, object]  # What the adapter has added in its `Progress`.
    prefix: Sequence[int] | None = None  # The fields of a `Prefix`, if digests of the batches were taken.
    ahead: Sequence[object] = ()  # The batches that the loaders' states are past, but which are not done.

    @property
    def has_loaders(self) -> bool:
        """A plain loop may save without having shown a loader."""
        return len(self.layout) > 1

    @property
    def is_over(self) -> bool:
        """Whether the epoch had no batch left. A trainer may know that before its loaders run out."""
        return bool(self.notes.get("is_over", self.is_exhausted))

    @property
    def states(self) -> list[object]:
        """The state of each loader. The list is empty unless they are stateful."""
        if self.loader_states is None:
            return []
        return self.loader_states[1]

    @property
    def fetches_in_states(self) -> int:
        """How many fetches the loaders' states are past. It exceeds `done` if the trainer reads ahead."""
        if self.loader_states is None:
            return 0
        return self.loader_states[0]

    def without_states(self) -> "Bookmark":
        return self._replace(loader_states=None)

    def encode(self) -> str:
        """Returns text, which every trainer's checkpoint can hold, and every loader of it can read."""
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
