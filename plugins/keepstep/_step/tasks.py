"""What an adapter hands to the stepper, and gets back for each pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from keepstep._step.merging import Outcome
from keepstep._step.sizing import Size, Splitter
from keepstep._step.traces import Traces

IDLE = object()  # the batch of a rank that has run out of data


class Pass(NamedTuple):
    """One forward pass, and in training its backward pass, for an adapter to run."""

    batch: Any
    share: float  # the factor for the loss
    is_last: bool
    rank_share: float = 1.0  # the task's `rank_weight` over the mean of all ranks'


@dataclass
class Task:
    """One batch. `run` makes a pass; `finish` turns the outcomes of the passes into the batch's result."""

    batch: Any
    run: Callable[[Pass], Any]
    finish: Callable[[list[Outcome], Traces], Any]
    size: Size
    splitter: Splitter
    metrics: Sequence[Any] = ()  # torchmetrics outside the model
    counts: bool = True  # False if the batch is only there to keep this rank in step
    rank_weight: int = 1  # for a trainer that weights ranks by their batches. Needs a size.
    ends_with_backward: bool = True  # no user code runs after it. The same on all ranks.
    before_replay: Callable[[], None] | None = None
    release: Callable[[], None] | None = None  # frees what an abandoned pass left with the trainer
