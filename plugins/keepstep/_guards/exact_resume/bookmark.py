"""One rank's place in its data, and its random state, as a checkpoint keeps them."""

import base64
import io
import zlib
from typing import Any, NamedTuple

import torch

ITER = 0  # among the numbers of the fetches, which begin at 1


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
    loader_states: tuple[int, list[Any]] | None  # of stateful loaders, after so many batches
    looks_ahead: bool
    notes: dict[str, Any]  # the adapter's

    def encode(self) -> str:
        """As text, which every trainer's checkpoint can hold, and every loader of it can read."""
        torch.save(self._asdict(), buffer := io.BytesIO())
        return base64.b64encode(zlib.compress(buffer.getvalue(), 1)).decode()

    @classmethod
    def decode(cls, text: str) -> "Bookmark":
        buffer = io.BytesIO(zlib.decompress(base64.b64decode(text)))
        return cls(**torch.load(buffer, map_location="cpu", weights_only=True))
