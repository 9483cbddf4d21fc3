"""How much each microbatch counts."""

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
        kinds = ((self.field, str | int), (self.ignore_index, int), (self.shifted, bool))
        if not all(isinstance(value, kind) for value, kind in kinds):
            raise ConfigurationError(f"TokenCount takes a key or index, an int and a bool, not {self}.")

    def __call__(self, batch: Any) -> Tensor:
        try:
            labels = batch[self.field]
        except (IndexError, KeyError, TypeError):
            labels = getattr(batch, str(self.field), None)
        if not isinstance(labels, Tensor):
            raise BatchError(f"TokenCount found no tensor {self.field!r} in the batch. Name it with field=.")
        return ((labels[..., 1:] if self.shifted else labels) != self.ignore_index).sum()
