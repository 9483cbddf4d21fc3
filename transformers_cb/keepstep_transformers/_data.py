"""Has the Trainer read its batches through an Epoch. A rank that is out of data runs an example instead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from transformers import Trainer, TrainingArguments
from transformers.trainer_pt_utils import find_batch_size

from keepstep._patching import wrapped
from keepstep._session import Epoch, Participation, Session, Skip, Source

_IGNORED_LABEL = -100


def has_uneven_batches(loader: object) -> bool:
    """Whether accelerate is told not to repeat samples to fill the ranks' last batches."""
    return not getattr(getattr(loader, "batch_sampler", None), "even_batches", True)


def take_padded(epoch: Epoch, count: int) -> list[tuple[object, Participation]]:
    """The next batches, up to that many, with an example for each that this rank lacks. Collective."""
    window = []
    for batch, participation in epoch.take(count, _count_samples):
        shown = epoch.shown(batch)
        if participation.is_padding:
            _ignore_labels(shown)
        window.append((shown, participation))
    return window


def _count_samples(batch: object) -> int:
    samples: int | None = find_batch_size(batch)
    if samples is None:
        return 1
    return samples


def _ignore_labels(example: object) -> None:
    """An example must add nothing to `num_items_in_batch`."""
    if not isinstance(example, Mapping):
        return
    for name in ("labels", "shift_labels"):
        labels = example.get(name)
        if isinstance(labels, torch.Tensor) and labels.dtype is torch.long:
            labels.fill_(_IGNORED_LABEL)


@dataclass
class _LoaderWithLength:
    """It has all that the Trainer reads of a loader to count the steps."""

    dataset: object
    length: int

    def __len__(self) -> int:
        return self.length


class TrainingData:
    """Describes the training loader, and holds the Epoch through which it is being read."""

    def __init__(self, trainer: Trainer, session: Session, patches: ExitStack) -> None:
        # Under ExactResume each epoch replaces this. Otherwise it serves for all, since it only pads.
        self.epoch = session.epoch(Source([]))
        self._trainer = trainer
        self._session = session
        self._needs_padding = False
        self._window: deque[Participation] = deque()  # It has an item for each batch that has yet to run.
        if not (session.needs.padding or session.needs.position):
            return
        patches.enter_context(wrapped(trainer, "set_initial_training_values", self._count_steps))
        patches.enter_context(wrapped(trainer, "get_batch_samples", self._next_window))

    def source(self, loader: Iterable[object]) -> Source:
        window = self._trainer.args.gradient_accumulation_steps
        return Source([loader], window=window, label="train", skip=Skip.BY_OPENING_LATER)

    def begin(self, source: Source) -> Epoch:
        self.epoch = self._session.epoch(source)
        return self.epoch

    def next_participation(self) -> Participation:
        """Call it once for each training batch."""
        if self._window:
            return self._window.popleft()
        return Participation()

    def _count_steps(
        self, count: Callable[..., object], args: TrainingArguments, loader: Iterable[object], *more: object
    ) -> object:
        """The length of an epoch sets the schedule, so all ranks go by the longest."""
        lengths = self.begin(self.source(loader)).compare_lengths(has_uneven_batches(loader))
        self._needs_padding = lengths.may_differ
        if lengths.longest is None or lengths.longest == lengths.own:
            return count(args, loader, *more)
        return count(args, _LoaderWithLength(getattr(loader, "dataset", loader), lengths.longest), *more)

    def _next_window(
        self,
        fetch: Callable[..., object],
        batches: Iterator[object],
        count: int,
        *args: object,
        **kwargs: object,
    ) -> object:
        batches = self.epoch.follow(batches)
        if self._needs_padding:
            window = take_padded(self.epoch, count)
            batches = (batch for batch, _ in window)
            self._window = deque(participation for _, participation in window)
        self.epoch.unfollow()
        return fetch(batches, count, *args, **kwargs)
