"""accelerate's `gather` and `reduce`, for ranks that bring different numbers of rows, or none that count.

accelerate needs the same shape on all ranks. A split batch, or a rank with a padding batch, breaks that.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from accelerate import Accelerator
from torch import Tensor

from keepstep._patching import wrapped
from keepstep._session import mapped


def ragged_gather(counts: bool, gather: Callable[[Tensor], Tensor], values: object) -> object:
    """Gathers each tensor's rows from the ranks on which `counts` holds. Collective, with a device sync."""

    def gather_rows(rows: Tensor) -> Tensor:
        rows = torch.atleast_1d(rows)
        if not counts:
            rows = rows[:0]
        lengths = gather(torch.tensor([len(rows)], device=rows.device)).tolist()
        longest = max(1, *lengths)
        padded = torch.cat([rows, rows.new_zeros(longest - len(rows), *rows.shape[1:])])
        blocks = gather(padded).chunk(len(lengths))
        return torch.cat([block[:length] for block, length in zip(blocks, lengths, strict=True)])

    return mapped(values, gather_rows)


@contextmanager
def ragged_collectives(accelerator: Accelerator, counts: bool) -> Iterator[None]:
    """Lets a loss gather and reduce its metrics. This rank adds nothing to them unless it `counts`."""

    def reduce(original: Callable[..., object], values: object, *args: object, **kwargs: object) -> object:
        if not counts:
            values = mapped(values, torch.zeros_like)
        return original(values, *args, **kwargs)

    with (
        wrapped(accelerator, "gather", partial(ragged_gather, counts)),
        wrapped(accelerator, "reduce", reduce),
    ):
        yield
