"""`TokenCount`, with which a user declares how much each microbatch of a split batch counts."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from keepstep._errors import BatchError, ConfigurationError


@dataclass(frozen=True)
class TokenCount:
    """A `weight=` for a loss that is a mean over the tokens whose label is not ignored.

    `field` is the key, attribute or index of the labels in a batch, and `ignore_index` the label that the
    loss skips. Set `shifted` if the model drops each sequence's first label, as causal language models do.
    """

    field: str | int = "labels"
    ignore_index: int = -100
    shifted: bool = False

    def __post_init__(self) -> None:
        if not (
            isinstance(self.field, str | int)
            and isinstance(self.ignore_index, int)
            and isinstance(self.shifted, bool)
        ):
            raise ConfigurationError(f"TokenCount takes a key or index, an int and a bool, not {self}.")

    def __call__(self, batch: Any) -> Tensor:
        """Returns the count as a tensor, so that the device is not synced."""
        try:
            labels = batch[self.field]
        except (IndexError, KeyError, TypeError):
            labels = getattr(batch, str(self.field), None)
        if not isinstance(labels, Tensor):
            raise BatchError(f"TokenCount found no tensor {self.field!r} in the batch. Name it with field=.")
        if self.shifted:
            labels = labels[..., 1:]
        return (labels != self.ignore_index).sum()
