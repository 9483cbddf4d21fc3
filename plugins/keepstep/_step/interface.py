"""What an adapter implements: a Host for its trainer, and a Step for each batch."""

import signal
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from keepstep._patching import wrapped
from keepstep._step.state.batch.snapshot import OuterState

if TYPE_CHECKING:
    from keepstep._remedies.splitting.known import Witness

NO_BATCH: Any = object()  # the batch of a rank that has run out of data


class Branch(NamedTuple):
    """Something on which a trainer's loop branches, so that ranks which differ in it part ways."""

    advice: str  # in which "{ranks}" stands for those whose value is true
    value: Hashable  # read with no device sync
    inside: str = ""  # a function of the trainer's. If given, the value only matters while a rank is in it.


class Host:
    """A trainer, as the core sees it. Engines wrap the model late, so what may change is a method."""

    accepts_no_loss = False  # whether one process trains on when its step returns None
    restores_signal_handlers = False  # whether its own teardown puts back the handlers that it found
    is_trial = False  # whether the loop is a search, such as for a learning rate, that is meant to diverge
    accumulation_advice = ""  # how the user tells it that a window goes on
    # HangReport's advice, by a function that only some ranks are in: one that the user's code has called,
    # and one that the trainer has called by itself.
    hang_advice: Mapping[str, str] = {}
    loop_advice: Mapping[str, str] = {}
    holders: Sequence[object] = ()  # on which a step keeps state, besides the model. They are no modules.

    def __init__(self, model: nn.Module, world_size: int, directory: str = ".") -> None:
        self.model, self.world_size, self.directory = model, world_size, directory

    def wrapped(self) -> nn.Module:
        """The model inside its engine's wrapper."""
        raise NotImplementedError

    def optimizers(self) -> Sequence[Any]:
        raise NotImplementedError

    def device(self) -> torch.device:
        raise NotImplementedError

    def step_count(self) -> int:
        raise NotImplementedError

    def at_step(self, count: int) -> AbstractContextManager[object]:
        """Around running an earlier batch again, whose loss may depend on the step count."""
        return nullcontext()

    def batch_name(self) -> str:
        """How the user would find the coming training batch, such as "batch 3 of epoch 0"."""
        return ""

    def last_checkpoint(self) -> str:
        """Where the run was last saved or loaded, for an error that ends it. Empty if that is not known."""
        return ""

    def with_option(self, option: str) -> str:
        """The line that gives keepstep an option, for advice that runs as it is printed."""
        return f"KeepStep({option})"

    def train_loaders(self) -> Sequence[Any]:
        return ()

    def follows_a_metric(self) -> bool:
        """Whether a scheduler does, as ReduceLROnPlateau."""
        return False

    def splits_samples(self) -> bool:
        """Whether ranks are given the same batch on purpose, as in context parallelism."""
        return False

    def log_metrics(self, metrics: dict[str, float]) -> None:
        """Hands keepstep's counts to the trainer's loggers."""

    def check_loops(self) -> None:
        """Probes the trainer's private names. Raises UnsupportedError if its loops cannot be wrapped."""

    def check_steps(self) -> None:
        """Raises UnsupportedError if the job's batches cannot be run as Steps."""

    def acts_after_backward(self) -> bool:
        """Whether a pass runs code of the user's after backward, which could still fail."""
        return True

    def signals(self) -> list[int]:
        """The signals whose handlers must run between batches, on all ranks together."""
        return [signal.SIGTERM]

    def branches(self) -> Sequence[Branch]:
        """For HangReport, which calls it from another thread."""
        return ()

    def loader_states(self, checkpoint: dict[str, Any]) -> list[Any] | None:
        """The list in which a checkpoint keeps the state of each stateful loader."""
        return None


class Logged(NamedTuple):
    """A value that a pass would have logged. It is held back until the batch has succeeded."""

    key: tuple[str, str]  # a scope, such as the hook, and the value's name
    value: Any  # a tensor or a torchmetrics Metric. In a filler, a float, or None for a Metric.
    reduction: str = "mean"  # or "sum", "min", "max" or "last"
    batch_size: int | None = None
    shared: Any = None  # if ranks reduce the value, picklable facts that let a peer log a filler
    own: Any = None  # for the adapter. None in a filler, which only keeps this rank in step.
    step_value: Any = None  # what a Metric made of this pass alone


class Result(NamedTuple):
    loss: Tensor | None = None
    outputs: Any = None
    logged: Sequence[Logged] = ()


class Microbatch(NamedTuple):
    batch: Any
    share: float = 1.0  # of its batch's weight
    samples: int = 0  # 0 if they were not counted
    factor: float = 1.0  # for the loss
    weight: float = 1.0  # that factor, but for what is owed to the other ranks and the trainer's own passes
    counts: bool = True  # False for a repeat that only keeps this rank in step
    is_first: bool = True  # of its batch
    is_last: bool = True  # of the attempt
    part: Any = None  # for the core, if it has cut the microbatch


class Step:
    """One batch. Its methods may run many times: for each microbatch, and for each attempt."""

    is_training = False  # the session sets it
    closes_window = True  # whether the optimizer steps after this batch
    skips_sync = False  # True to have keepstep hold back the engine's gradient sync
    has_zero_grad = False  # whether the trainer clears gradients after this forward, opening a window
    zero_grad_runs_user_code = False  # which may change buffers
    metrics: Sequence[Any] = ()  # the torchmetrics outside the model that a pass updates
    counts = True  # False if the batch is only there to keep this rank in step
    label = ""  # batches with one label share a microbatch size. By default "train" or "eval".
    variant: Hashable = None  # tells apart the steps of one label that run different code
    may_split = True  # False to try no remedy at all
    has_own_backward = False  # whether `backward` runs code of the user's, which keepstep cannot look into
    batch_size_option = "the evaluation's batch size"  # as the user sets it
    padded_outputs: Container[tuple[Any, ...]] = ()  # the paths of rows whose last column is their padding
    loader_batch_size: int | None = None  # tells a list of samples from a list of fields
    # For a trainer with microbatches of its own. After the batch, `microbatch_size` is the size now in use.
    microbatch_size: int | None = None
    is_size_automatic = False
    rank_weight = 1  # how much this rank's batch counts among all ranks'
    split: Callable[[Any, int], Sequence[Any]] | None = None
    splits_rows = False  # whether `split` only cuts each field along its first dimension
    smallest_part = 1  # the samples that `split` keeps together
    count_samples: Callable[[Any], int] | None = None
    weight: Callable[[Any], Any] | None = None
    microbatch = Microbatch(None)  # that is running, or the probe. It is set before each pass.

    def __init__(self, batch: Any) -> None:
        self.batch = batch  # whole and as it arrived, while it runs. None in between.

    def forward(self, batch: Any) -> tuple[Tensor | None, Any]:
        """The loss and the outputs for the batch, for a microbatch of it, or for a probe."""
        raise NotImplementedError

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def zero_grad(self) -> None:
        """If it `has_zero_grad`, clears the gradients between its first forward and backward. Runs once."""

    def around_pass(self) -> AbstractContextManager[list[Logged]]:
        """Around forward and backward. Gives the list that collects what the pass logs."""
        return nullcontext([])

    def outer_state(self) -> OuterState | None:
        """Before the first pass, saves what the step reads from the code around it."""
        return None

    def reaches(self) -> Sequence[object]:
        """The user's own functions that a pass may run besides the model's, with what they are given."""
        return ()

    def telling(self, witness: "Witness") -> AbstractContextManager[object]:
        """Around a pass, has `witness.returned` called with the loss as the user's step returns it."""

        def forward(original: Callable[[Any], tuple[Tensor | None, Any]], batch: Any) -> Any:
            loss, outputs = original(batch)
            witness.returned(loss)
            return loss, outputs

        return wrapped(self, "forward", forward)

    def promise(self) -> Any:
        """For an evaluation that is known to treat each sample by itself, its loss's `weight=`. Else None."""
        return None

    def release(self) -> None:
        """Frees what an abandoned pass has left with the trainer."""

    def before_replay(self) -> None:
        """Before the batch runs again in the middle of a window."""


class FusedStep(Step):
    """For a trainer that runs forward and backward in one call. Its `forward` serves only for probes."""

    def run(self, microbatch: Microbatch) -> Result:
        """Weights the loss by `microbatch.factor`, and calls `Session.backward_target` before backward."""
        raise NotImplementedError
