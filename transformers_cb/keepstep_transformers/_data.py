"""Gives every rank as many batches as the longest has. One that is out of data runs an example instead."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import has_length

from keepstep._patching import wrapped
from keepstep._session import NO_BATCH, Padding, Session

_IGNORED_LABEL = -100


class Turnout(NamedTuple):
    """What the ranks have brought to one batch."""

    is_idle: bool = False  # this rank
    is_ragged: bool = False  # the ranks differ in their rows
    weight: float = 1.0  # of a rank that has a batch, which makes up for those that have none


class Filler:
    """For one loader. Each method is collective."""

    def __init__(self, loader: Any, session: Session) -> None:
        assert session.coordinator is not None
        self._padding, own = Padding(session.coordinator), len(loader) if has_length(loader) else None
        self.longest = self._padding.longest(own)
        is_stream = isinstance(getattr(loader, "dataset", loader), torch.utils.data.IterableDataset)
        self.is_unpadded = not getattr(getattr(loader, "batch_sampler", None), "even_batches", True)
        may_differ = is_stream or own is None or own != self.longest or self.is_unpadded
        self.is_needed = bool(self._padding.longest(may_differ))

    def take(self, batches: Iterator[Any], count: int) -> list[tuple[Any, Turnout]]:
        """The next batches, up to that many. None are left once no rank has any."""
        own, found = list(itertools.islice(batches, count)), []
        sizes = [find_batch_size(batch) or 1 for batch in own] + [0] * (count - len(own))
        for batch, rows in zip(
            [*own, *[NO_BATCH] * count], filter(any, self._padding.sizes(sizes)), strict=False
        ):
            shown, is_idle = self._padding.shown(batch), batch is NO_BATCH
            turnout = Turnout(is_idle, len(set(rows)) > 1, len(rows) / sum(map(bool, rows)))
            found.append((_without_labels(shown) if is_idle else shown, turnout))
        return found


def _without_labels(batch: Any) -> Any:
    """So that it adds nothing to `num_items_in_batch`."""
    for name in ("labels", "shift_labels") if isinstance(batch, Mapping) else ():
        if isinstance(labels := batch.get(name), torch.Tensor) and labels.dtype is torch.long:
            labels.fill_(_IGNORED_LABEL)
    return batch


@dataclass
class _WithLength:
    dataset: Any
    length: Any

    def __len__(self) -> int:
        return int(self.length)


class TrainingBatches:
    def __init__(self, trainer: Any, session: Session, patches: ExitStack) -> None:
        self._session = session
        self._filler: Filler | None = None
        self.turnouts: deque[Turnout] = deque()  # of the window's batches that have yet to run
        patches.enter_context(wrapped(trainer, "set_initial_training_values", self._count_steps))
        patches.enter_context(wrapped(trainer, "get_batch_samples", self._next_window))

    def _count_steps(self, count: Any, args: Any, loader: Any) -> Any:
        """The length of an epoch sets the schedule, so all ranks go by the longest."""
        self._filler = filler = Filler(loader, self._session)
        is_short = filler.longest is not None and filler.longest != len(loader)
        return count(
            args, _WithLength(getattr(loader, "dataset", loader), filler.longest) if is_short else loader
        )

    def _next_window(self, fetch: Any, batches: Iterator[Any], count: int, *args: Any, **kwargs: Any) -> Any:
        if self._filler and self._filler.is_needed and self._session.padding:
            window = self._filler.take(batches, count)
            batches, self.turnouts = (batch for batch, _ in window), deque(each for _, each in window)
        return fetch(batches, count, *args, **kwargs)
