"""What an adapter tells the core about its trainer, and about each of the trainer's loops."""

import signal
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer


class Advice(NamedTuple):
    """The sentences in keepstep's errors that differ from one trainer to the next."""

    # The line that gives keepstep an option. It must run as it is printed.
    option: str = "KeepStep({option})"
    # How the user tells the trainer that more batches follow before the optimizer steps.
    accumulation: str = ""
    # What to do about a hang in which only some ranks are inside a function, by that function's name.
    # The first table is for functions that the user has called, and the second for the trainer's own calls.
    for_user_calls: Mapping[str, str] = MappingProxyType({})
    for_trainer_calls: Mapping[str, str] = MappingProxyType({})


class HostSpec(NamedTuple):
    """The facts about a trainer that hold for a whole job."""

    world_size: int
    # The trainer's output folder, under which reports are written.
    directory: str = "."
    # Whether a single process trains on when its step returns None.
    accepts_no_loss: bool = False
    # Whether a later job on the same model, in this process, goes on with what the guards have learnt.
    remembers_state: bool = False
    # Objects besides the model whose attributes a step may change, such as the trainer itself.
    holders: Sequence[object] = ()
    advice: Advice = Advice()
    # Whether its training batches are `ManualStep`s.
    has_manual_steps: bool = False


class LoopSpec(NamedTuple):
    """The facts about one run of a trainer's loop, such as one call of `fit`."""

    is_training: bool
    # Whether the loop is a search, as for a learning rate, which is meant to diverge.
    is_trial: bool = False
    # Whether a pass runs the user's code after backward. If not, the ranks need one exchange less.
    acts_after_backward: bool = True
    # Whether ranks get the same batch on purpose, as in context parallelism.
    splits_samples: bool = False
    # Whether a redo keeps the gradients that wait when a window opens, as those of a second optimizer may.
    keeps_opening_gradients: bool = False
    # The signals whose handlers must wait until all ranks can run them between the same two steps.
    signals: Sequence[int] = (signal.SIGTERM,)
    # Whether the trainer's own teardown puts back the signal handlers that it found.
    restores_signal_handlers: bool = False


class Whereabouts(NamedTuple):
    """How far a run has come, in words by which the user can find the place. Each is empty if unknown."""

    # The coming training batch, such as "batch 3 of epoch 0".
    batch: str = ""
    # Where the run was last saved, or loaded from.
    checkpoint: str = ""


class Branch(NamedTuple):
    """A value on which a trainer's loop branches, so that ranks which differ in it wait for each other."""

    # In this sentence, "{ranks}" stands for the ranks whose value is true.
    advice: str
    # It must be read with no device sync, because the device may be stuck.
    value: Hashable
    # If the name of a function is given, the value matters only while some rank is inside it.
    inside: str = ""


class Host:
    """A trainer, as the core sees it. Trainers wrap the model late, so all that may change is a method."""

    def __init__(self, model: nn.Module, spec: HostSpec) -> None:
        """`model` is the user's own, with no engine's wrapper around it."""
        self.model = model
        self.spec = spec

    def wrapped(self) -> nn.Module:
        """Returns the model inside its engine's wrapper, or the model itself if there is none."""
        raise NotImplementedError

    def optimizers(self) -> Sequence[Optimizer]:
        """Under DeepSpeed, either its engine or its optimizer will do."""
        raise NotImplementedError

    def device(self) -> torch.device:
        """Returns the device on which the model computes."""
        raise NotImplementedError

    def step_count(self) -> int:
        """Returns the step that messages name."""
        raise NotImplementedError

    def at_step(self, count: int) -> AbstractContextManager[object]:
        """Has the trainer show an earlier step count, since the loss of a replayed batch may depend on it."""
        return nullcontext()

    def whereabouts(self) -> Whereabouts:
        return Whereabouts()

    def train_loaders(self) -> Sequence[object]:
        return ()

    def follows_a_metric(self) -> bool:
        """Tells whether a scheduler reads a logged value, as ReduceLROnPlateau does."""
        return False

    def branches(self) -> Sequence[Branch]:
        """A hang report calls this from another thread."""
        return ()

    def log_metrics(self, metrics: dict[str, float]) -> None:
        """Hands keepstep's counts to the trainer's loggers."""

    def check(self, for_steps: bool) -> None:
        """Raises UnsupportedError if the trainer's loops cannot be wrapped, as when a private name is gone.

        With `for_steps`, it also raises if the job's batches cannot be run as Steps.
        """
