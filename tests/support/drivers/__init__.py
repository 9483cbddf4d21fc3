"""One module for each adapter. It runs a `Job` on its real trainer, for the suite in `tests/contract`.

A driver has `ENGINES`, `LACKS` (of "windows", "uneven_data", "metrics" and "checkpoints") and `fit(job)`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from support import toy


@dataclass
class Job:
    """One epoch on this rank. The driver wraps `net` for the engine, with each `toy.Block` as a unit."""

    engine: str
    net: nn.Module
    batches: Sequence = field(default_factory=lambda: [toy.batch(step) for step in range(4)])
    options: dict | None = field(default_factory=dict)  # of KeepStep. None leaves keepstep out.
    loss: Callable = toy.error  # of the net's output and its input. It may return None.
    optimizer: Callable = toy.sgd  # of the parameters
    accumulate: int = 1  # batches in an optimizer step. The driver divides each loss by it.
    validation: Sequence = ()  # batches to run through the net after training, in eval mode
    before_batch: Callable = lambda index: None
    after_batch: Callable = lambda index: None  # after the optimizer's step
    save: str | None = None  # where to write a checkpoint after the epoch
    resume: str | None = None  # a checkpoint to load first. The batches are then a second epoch.


class Finished(NamedTuple):
    weights: dict  # `engines.full_weights`, by the names in `net`
    metrics: dict  # the latest value of each `keepstep/` metric that the trainer's logger was given
