"""One batch as an adapter hands it to the core, and the values that go in and out of it."""

import enum
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from keepstep._integrations.stock_models import UnknownLoss, Weight
from keepstep._step.state.batch.snapshot import OuterState

if TYPE_CHECKING:
    from keepstep._step.rules import Part

# The batch of a rank that has run out of data. The rank still runs the step, to keep its peers company.
NO_BATCH = object()


class Logged(NamedTuple):
    """A value that a pass would have logged. It is held back until the batch has succeeded."""

    # A scope, such as the hook that has logged the value, and the value's name.
    key: tuple[str, str]
    # A tensor or a torchmetrics Metric. A rank that only repeats a peer's call has a float, or None.
    value: Any
    # One of "mean", "sum", "min", "max" and "last".
    reduction: str = "mean"
    batch_size: int | None = None
    # If the ranks reduce the value, these picklable options let a rank with no batch repeat the call.
    shared: dict[str, object] | None = None
    # The adapter's own options for the call. They are None on a rank that only repeats it.
    own: dict[str, Any] | None = None
    # What a Metric has made of this pass alone.
    step_value: object = None


class Result(NamedTuple):
    """What a pass has given, or all passes of a batch together."""

    loss: Tensor | None = None
    outputs: Any = None
    logged: Sequence[Logged] = ()
    # For a trainer with microbatches of its own, the core adds the size that is now in use.
    microbatch_size: int | None = None


class Microbatch(NamedTuple):
    """What one pass runs on. In a healthy step it is the whole batch."""

    batch: Any
    # Its share of the batch's weight.
    share: float = 1.0
    # It is 0 if the samples were not counted.
    samples: int = 0
    # The loss is multiplied by `factor`. `weight` is the part of that which comes from keepstep's own cut,
    # without what makes up for the other ranks and for the trainer's own microbatches.
    factor: float = 1.0
    weight: float = 1.0
    # It is False for a repeat that only gives this rank as many passes as its peers have.
    counts: bool = True
    # Whether it is the first of its batch, and whether it is the last of the attempt.
    is_first: bool = True
    is_last: bool = True
    # How its values join those of the others, if keepstep has cut it and checked the cut.
    part: "Part | None" = None


class SplitSpec(NamedTuple):
    """What a trainer knows about cutting its batches. With the defaults, keepstep cuts along the rows."""

    # The trainer's own function that cuts a batch into microbatches of a size.
    split: Callable[[Any, int], Sequence[object]] | None = None
    # Whether `split` only cuts each field along its first dimension, as keepstep would.
    splits_rows: bool = False
    count_samples: Callable[[Any], int] | None = None
    # How much a microbatch counts for the trainer, if not by its samples.
    weight: Callable[[Any], float | Tensor] | None = None
    # The number of samples that `split` keeps together, such as a chosen and a rejected answer.
    smallest_part: int = 1
    # It tells a batch that is a list of samples from one that is a list of fields.
    loader_batch_size: int | None = None
    # The size of the trainer's own microbatches, and whether the trainer would halve it by itself.
    microbatch_size: int | None = None
    is_size_automatic: bool = False
    # The paths of the outputs whose last column is padding, with which shorter rows can be filled up.
    padded_outputs: Container[tuple[object, ...]] = ()
    # The setting that an evaluation's last error names.
    batch_size_option: str = "the evaluation's batch size"
    # Whether the user takes a training step's outputs for the whole batch's, so that a split must give those.
    needs_exact_outputs: bool = False


class ZeroGrad(enum.Enum):
    """When a trainer clears the gradients of the last window."""

    ELSEWHERE = enum.auto()
    # Between this batch's forward and backward, as Lightning does. The batch then opens a window.
    AFTER_FORWARD = enum.auto()
    # The same, with hooks of the user's, whose effects a retry must repeat.
    AFTER_FORWARD_WITH_HOOKS = enum.auto()


class StepSpec(NamedTuple):
    """The facts about a step that hold for all of its passes."""

    # Whether the optimizer steps after this batch. DeepSpeed's own count overrules it.
    closes_window: bool = True
    # Whether keepstep holds back the engine's gradient sync, in place of the trainer's `no_sync()`.
    skips_sync: bool = False
    # The optimizer that the batch is for, if several step at different times. Each has its own window.
    optimizer: Optimizer | None = None
    zero_grad: ZeroGrad = ZeroGrad.ELSEWHERE
    # Steps with one label share a plan. The default is "train" or "eval".
    label: str = ""
    # It tells apart the steps of one label that run different code. Each is checked by itself.
    variant: Hashable = None
    # It is False if the batch is only run to keep this rank in step with its peers.
    counts: bool = True
    # How much this rank's batch counts among those of all ranks.
    rank_weight: int = 1
    # The modules and the torchmetrics outside the model that a pass uses. A retry puts their state back.
    other_modules: Sequence[nn.Module] = ()
    metrics: Sequence[nn.Module] = ()
    # Whether backward runs code of the user's, which may change gradients. Such a batch is never split.
    has_own_backward: bool = False
    # It is False if the trainer must see an out-of-memory error, as in a search for the batch size.
    allows_remedies: bool = True
    splitting: SplitSpec = SplitSpec()


class Backward(Protocol):
    """Stands between a training pass's loss and its backward, where the ranks meet. It is collective.

    A step uses it exactly once in a pass, also if it has no loss.
    """

    def __call__(self, loss: Tensor | None, run: Callable[[Tensor], object]) -> None:
        """Has `run` do backward on the weighted loss, or on a placeholder if peers need this rank in it."""

    def begin(self, loss: Tensor | None, terms: object, is_weighted: bool = False) -> Any:
        """Serves in place of the call, where the trainer runs backward itself. Returns what to run it on.

        `terms` is what the trainer adds up to the `loss`. `is_weighted` says that the trainer has already
        multiplied them by the microbatch's factor.
        """

    def end(self) -> None:
        """Completes the gradients early, for a trainer whose hooks look at them before the pass ends."""


class LossObserver(Protocol):
    """Watches one pass, to tell whether its loss is a stock one, whose batch may be split."""

    # The count of items that the trainer has given the step to divide its loss by, if it gives one.
    num_items: object

    def call(
        self,
        compute: Callable[[], Any],
        inputs: Mapping[str, object],
        weigh: Callable[[], Weight | UnknownLoss],
    ) -> Any:
        """Runs a trainer's stock loss function of `inputs`. `weigh` tells how that weights its rows."""

    def refuse(self, reason: str) -> None:
        """Rules out the split, for a reason that only the adapter can see."""

    def returned(self, loss: object) -> None:
        """Takes the loss as the user's step has returned it, before the trainer scales it."""


class Step:
    """One batch, with the code that runs it.

    `run` is called once for a healthy batch. After a failure it is called for each probe, microbatch and
    attempt, and again while later batches of the window run. So it must not step the optimizer, nor move
    the trainer's counters.
    """

    def __init__(self, batch: object, spec: StepSpec) -> None:
        # The batch is whole and as it arrived while the step runs, and None in between, to free the device.
        self.batch: Any = batch
        self.spec = spec
        # The session sets it.
        self.is_training = False

    @property
    def label(self) -> str:
        if self.spec.label:
            return self.spec.label
        if self.is_training:
            return "train"
        return "eval"

    def run(self, microbatch: Microbatch, backward: Backward | None) -> Result:
        """Runs one pass on `microbatch.batch`, which may be NO_BATCH.

        `backward` is None in an evaluation and in a probe, which end after forward.
        """
        raise NotImplementedError

    def zero_grad(self) -> None:
        """Clears the gradients, if `spec.zero_grad` says that this is the step's job. It is called once."""

    def before_replay(self) -> None:
        """Prepares for running this batch again in the middle of a window."""

    def release(self) -> None:
        """Frees what an abandoned pass has left with the trainer, such as its outputs."""

    def outer_state(self) -> OuterState | None:
        """Saves what the step reads from the code around it, before its first pass."""
        return None

    def reaches(self) -> Sequence[object]:
        """Returns the user's functions that a pass runs besides the model's. What they name is put back."""
        return ()

    def observed_by(self, observer: LossObserver) -> AbstractContextManager[object]:
        """Surrounds a pass. A step that scales the user's loss shows the observer the loss before that."""
        return nullcontext()

    def stock_weight(self) -> Weight | None:
        """Returns how an evaluation's loss weights its samples, if each is known to be treated by itself."""
        return None
