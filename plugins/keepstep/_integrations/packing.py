"""Batches of sequences that lie end to end, as from `padding_free`, packing or DataCollatorWithFlattening."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from keepstep._errors import BatchError

_DERIVED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Packing:
    """The samples of a single row are its sequences. Otherwise they are the rows."""

    def __init__(self, batch: Any) -> None:
        self.is_one_row = len(batch["position_ids"]) == 1

    @classmethod
    def of(cls, batch: Any) -> "Packing | None":
        """None for an ordinary batch. It does not sync the device."""
        positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
        if not isinstance(positions, Tensor) or positions.ndim != 2 or "attention_mask" in batch:
            return None
        return cls(batch) if len(positions) == 1 or "cu_seq_lens_q" in batch else None

    def count(self, batch: Any) -> int:
        return len(self._bounds(batch)) - 1

    def split(self, batch: Any, size: int) -> list[dict[str, Any]]:
        bounds = self._bounds(batch)
        return [
            self._piece(batch, slice(*pair)) for pair in itertools.pairwise([*bounds[:-1:size], bounds[-1]])
        ]

    def predicts_across(self, batch: Any) -> bool:
        """Whether the last token of a sequence must predict the first of the next. It syncs the device."""
        starts = _sequence_bounds(batch["position_ids"])[1:-1]
        if "shift_labels" in batch or "labels" not in batch:
            return False
        return bool((batch["labels"].flatten()[starts] != -100).any())

    def _bounds(self, batch: Any) -> list[int]:
        positions = batch["position_ids"]
        return _sequence_bounds(positions).tolist() if self.is_one_row else list(range(len(positions) + 1))

    def _piece(self, batch: Any, span: slice) -> dict[str, Any]:
        piece = {}
        for name, value in batch.items():
            if name in _DERIVED or not (isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))):
                piece[name] = value
            elif isinstance(value, Tensor) and value.shape[:2] == batch["position_ids"].shape:
                piece[name] = value[:, span] if self.is_one_row else value[span]
            else:
                raise BatchError(
                    f"Cannot split the packed batch: batch[{name!r}] has no value for each token."
                )
        bounds = _sequence_bounds(positions := piece["position_ids"]).int()
        longest, index = int(bounds.diff().max()), torch.repeat_interleave(bounds.diff()).view_as(positions)
        derived = dict(zip(_DERIVED, [bounds, bounds, longest, longest, index], strict=True))
        return piece | {name: value for name, value in derived.items() if name in piece}


def _sequence_bounds(positions: Tensor) -> Tensor:
    """In the flattened rows. As in transformers, a sequence ends where its positions stop counting up."""
    starts = (positions.diff(prepend=positions[:, :1]) != 1).flatten()
    return torch.cat([starts, starts.new_ones(1)]).nonzero().flatten()
