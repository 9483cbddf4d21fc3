"""accelerate's `gather` and `reduce`, for ranks that bring different numbers of rows, or none that count."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from keepstep._patching import wrapped
from keepstep._session import mapped


def ragged_gather(counts: bool, gather: Any, values: Any) -> Any:
    """The rows of the ranks that count. Collective, and it syncs the device."""

    def gathered(own: Tensor) -> Tensor:
        own = torch.atleast_1d(own)[: None if counts else 0]
        lengths = gather(torch.tensor([len(own)], device=own.device)).tolist()
        padded = torch.cat([own, own.new_zeros(max(1, *lengths) - len(own), *own.shape[1:])])
        blocks = gather(padded).chunk(len(lengths))
        return torch.cat([block[:length] for block, length in zip(blocks, lengths, strict=True)])

    return mapped(values, gathered)


@contextmanager
def ragged(accelerator: Any, counts: bool) -> Iterator[None]:
    def reduce(original: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        return original(values if counts else mapped(values, torch.zeros_like), *args, **kwargs)

    with (
        wrapped(accelerator, "gather", partial(ragged_gather, counts)),
        wrapped(accelerator, "reduce", reduce),
    ):
        yield
