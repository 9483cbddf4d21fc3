"""Gives every rank as many batches as the longest has, so that Lightning's counters agree on all."""

import sys
from collections.abc import Callable, Sized
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.utils.data import IterableDataset

from keepstep._distributed.coordinator import Coordinator
from keepstep._guards.lockstep.idling import Example
from keepstep._patching import replaced, wrapped
from keepstep._step.tasks import IDLE
from keepstep._suite import Stage
from keepstep_lightning._entry import own_loader_state
from keepstep_lightning._loops import logs


def even_out_lengths(trainer: Any, is_still_on: Callable[[], bool], cleanup: ExitStack) -> None:
    """From `setup` on: `estimated_stepping_batches` reads the lengths before the run starts."""

    def longest(length: int) -> int:
        mine = torch.tensor(length, device=trainer.strategy.root_device)
        return int(trainer.strategy.reduce(mine, reduce_op="max"))

    def training_length(sized_len: Callable[[Any], int | None], loader: Any) -> int | None:
        length = sized_len(loader)
        if length is None or loader is not trainer.fit_loop._combined_loader or not is_still_on():
            return length
        return longest(length)

    def evaluation_limit(parse: Callable[..., Any], *args: Any) -> Any:
        limit = parse(*args)
        # A rank with a limit of zero would skip the whole loop.
        return limit if limit == float("inf") else max(limit, longest(min(limit, 1)))

    fit_loop, evaluation_loop = (
        sys.modules[type(loop).__module__] for loop in (trainer.fit_loop, trainer.test_loop)
    )
    cleanup.enter_context(wrapped(fit_loop, "sized_len", training_length))
    cleanup.enter_context(wrapped(evaluation_loop, "_parse_num_batches", evaluation_limit))
    cleanup.enter_context(
        replaced(trainer.lightning_module, "allow_zero_length_dataloader_with_multiple_devices", True)
    )


def has_sure_length(combined_loader: Any) -> bool:
    return all(
        isinstance(loader, Sized) and not isinstance(getattr(loader, "dataset", loader), IterableDataset)
        for loader in combined_loader.flattened
    )


def may_be_uneven(loop: Any, coordinator: Coordinator) -> bool:
    """Whether the ranks may have different numbers of batches in an evaluation loop. Collective."""
    counts = hash(tuple(loop.max_batches)) if has_sure_length(loop._combined_loader) else -1
    return any(other == -1 or other != counts for (other,) in coordinator.exchange([counts]))


def evaluation_loops(trainer: Any) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


class TrainingBatches:
    """Stands in for Lightning's fetcher. The hooks around a batch that a rank lacks are shown an example."""

    def __init__(self, trainer: Any, stage: Stage) -> None:
        self.is_idle = self.done = False
        self._trainer, self._coordinator, self._example = (
            trainer,
            stage.coordinator,
            Example(stage.coordinator),
        )
        self._fetcher: Any = None
        stage.cleanup.enter_context(wrapped(trainer.fit_loop.epoch_loop, "advance", self._advance))

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        self._fetcher = fetcher
        with wrapped(self._trainer.fit_loop._results, "log", self._log):
            advance(self)

    def _log(self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any) -> None:
        """What a hook logs of the example must not count towards the epoch."""
        if self.is_idle and isinstance(value, torch.Tensor):
            value = torch.zeros_like(value) if logs.reduction_of(options) == "sum" else value
            options["batch_size"] = 0
        log(hook, name, value, **options)

    def __next__(self) -> tuple[Any, int, int]:
        fetcher = self._fetcher
        is_past_end = fetcher.length is not None and fetcher.fetched >= fetcher.length  # as after a resume
        item = None if is_past_end else next(fetcher, None)
        if has_sure_length(fetcher.combined_loader):
            remaining = (
                self._trainer.num_training_batches
                - self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
            )
        else:
            remaining = max(self._coordinator.exchange([0 if item is None else 2 - fetcher.done]))[0]
        if remaining <= 0:
            raise StopIteration
        self.done, self.is_idle = remaining == 1, item is None or item[0] is None
        return self._example.instead_of(None if self.is_idle or item is None else item[0]), 0, 0


class EvaluationBatches:
    """Stands in for Lightning's fetcher. No rank moves on to the next loader before all have."""

    def __init__(self, fetcher: Any, coordinator: Coordinator) -> None:
        self._fetcher, self._coordinator = fetcher, coordinator
        self._item: Any = None
        self.done = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __next__(self) -> tuple[Any, int, int]:
        item = self._item = self._item or next(self._fetcher, None)
        rows = self._coordinator.exchange([item[2], not self._fetcher.done] if item else [sys.maxsize, 0])
        loader = min(rows)[0]
        if loader == sys.maxsize:
            raise StopIteration
        self.done = not any(has_more or loader < own < sys.maxsize for own, has_more in rows)
        if not item or item[2] != loader:
            return IDLE, 0, loader
        self._item = None
        return tuple(item)


def save_loader_states(checkpoint: dict[str, Any], coordinator: Coordinator) -> list[Any] | None:
    """Lightning saves rank 0's alone, yet ranks are at different places. Collective if there are any."""
    own = own_loader_state(checkpoint)
    with suppress(RuntimeError):  # the groups are closed, and the weights matter more
        return coordinator.gather(own) if own else None
    return None


def load_loader_state(checkpoint: dict[str, Any], states: list[Any], rank: int, world: int) -> None:
    if len(states) == world and own_loader_state(checkpoint):
        checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states[rank]
