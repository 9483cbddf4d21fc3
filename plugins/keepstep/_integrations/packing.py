"""Splits batches whose sequences lie end to end in a row.

They come from TRL's `padding_free` and packing, and from transformers' DataCollatorWithFlattening. Such a
batch has no attention mask: its `position_ids` tell where each sequence begins.
"""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from keepstep._errors import BatchError

_IGNORED_LABEL = -100
# These fields describe where the sequences lie, so they are computed again for each microbatch.
_LAYOUT_FIELDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Packing:
    """Counts and splits the samples of a packed batch, and of the microbatches that are cut from it.

    If the batch is a single row, its samples are the sequences in that row. Otherwise they are the rows.
    """

    def __init__(self, is_one_row: bool) -> None:
        self.is_one_row = is_one_row

    @classmethod
    def of(cls, batch: object) -> "Packing | None":
        """Returns None for a batch that is not packed. It reads only shapes, so the device is not synced."""
        if not isinstance(batch, Mapping) or "attention_mask" in batch:
            return None
        positions = batch.get("position_ids")
        if not isinstance(positions, Tensor) or positions.ndim != 2:
            return None
        is_one_row = len(positions) == 1
        if is_one_row or "cu_seq_lens_q" in batch:
            return cls(is_one_row)
        return None

    def count(self, batch: Mapping[str, Tensor]) -> int:
        return len(self._sample_bounds(batch)) - 1

    def split(self, batch: Mapping[str, Tensor], size: int) -> list[dict[str, object]]:
        """Returns microbatches of at most `size` samples."""
        *starts, end = self._sample_bounds(batch)
        cuts = [*starts[::size], end]
        return [self._microbatch(batch, slice(start, stop)) for start, stop in itertools.pairwise(cuts)]

    def predicts_across(self, batch: Mapping[str, Tensor]) -> bool:
        """Tells whether the last token of a sequence must predict the first of the next.

        A cut between the two would drop that term from the loss. This syncs the device.
        """
        if "shift_labels" in batch or "labels" not in batch:
            return False
        later_starts = _sequence_bounds(batch["position_ids"])[1:-1]
        return bool((batch["labels"].flatten()[later_starts] != _IGNORED_LABEL).any())

    def _sample_bounds(self, batch: Mapping[str, Tensor]) -> list[int]:
        positions = batch["position_ids"]
        if self.is_one_row:
            return _sequence_bounds(positions).tolist()
        return list(range(len(positions) + 1))

    def _cut(self, values: Tensor, span: slice) -> Tensor:
        if self.is_one_row:
            return values[:, span]
        return values[span]

    def _microbatch(self, batch: Mapping[str, Tensor], span: slice) -> dict[str, object]:
        positions = batch["position_ids"]
        layout = _layout(self._cut(positions, span))
        microbatch: dict[str, object] = {}
        for name, value in batch.items():
            if name in _LAYOUT_FIELDS:
                microbatch[name] = layout[name]
            elif _is_scalar(value):
                microbatch[name] = value
            elif isinstance(value, Tensor) and value.shape[:2] == positions.shape:
                microbatch[name] = self._cut(value, span)
            else:
                raise BatchError(
                    f"Cannot split the packed batch: batch[{name!r}] has no value for each token."
                )
        return microbatch


def _is_scalar(value: object) -> bool:
    return not isinstance(value, list | tuple) and getattr(value, "ndim", 0) == 0


def _layout(positions: Tensor) -> dict[str, Tensor | int]:
    """Computes each of `_LAYOUT_FIELDS` as the collator would have for these positions."""
    bounds = _sequence_bounds(positions).int()
    lengths = bounds.diff()
    longest = int(lengths.max())
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": torch.repeat_interleave(lengths).view_as(positions),
    }


def _sequence_bounds(positions: Tensor) -> Tensor:
    """Returns where each sequence starts in the flattened rows, and then where the last one ends.

    As in transformers, a sequence ends where its positions stop counting up.
    """
    is_start = (positions.diff(prepend=positions[:, :1]) != 1).flatten()
    return torch.cat([is_start, is_start.new_ones(1)]).nonzero().flatten()
