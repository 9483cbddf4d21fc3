"""The optimizers' settings and their schedulers' counts, which a step that runs twice must change only once.

Each run of a batch starts from the values that its first run had. The change may also depend on what is not
put back, such as a flag that it has been made, or the rows of a part. So all runs must agree on it.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from keepstep._errors import OutOfMemoryError
from keepstep._step.state.values.host_copies import HostCopy

# These count whatever their type. A flag does not: a schedule-free optimizer's describes its weights.
_SETTINGS = ("lr", "betas", "_last_lr")
_NUMBERS = (int, float)

# A key has the number of the optimizer or scheduler, that of the parameter group, and the setting's name.
Values = dict[tuple[int, int, str], object]


class _SavedTensor(NamedTuple):
    """A rate that is a tensor needs a copy, since a scheduler writes into it."""

    tensor: Tensor
    copy: HostCopy

    def __str__(self) -> str:
        return str(self.copy.values.tolist())


def _are_equal(first: object, second: object) -> bool:
    if isinstance(first, _SavedTensor) and isinstance(second, _SavedTensor):
        return first.copy.equals(second.copy.values)
    return type(first) is type(second) and (first is second or bool(first == second))


def changes(before: Values, after: Values) -> Values:
    """Returns the new values, with all those of a scheduler that was found in between.

    This syncs the device if a rate is a tensor there.
    """
    return {key: value for key, value in after.items() if not _are_equal(before.get(key), value)}


@dataclass
class BatchSchedule:
    """The settings as one batch first found them, and as its runs have left them."""

    start: Values
    # Earlier runs have left these values, and the last run must too.
    expected: list[Values] = field(default_factory=list)


class Schedules:
    """Reads and writes the settings of all optimizers and schedulers that it follows."""

    def __init__(self) -> None:
        # The optimizer of an earlier job must not be kept alive.
        self._owners: list[weakref.ref[Optimizer | LRScheduler]] = []

    def follow(
        self, optimizers: Sequence[Optimizer], schedulers: Sequence[LRScheduler], after_failure: bool
    ) -> None:
        """Healthy batches follow schedulers only if an optimizer shows that one may advance in each step."""
        found: list[Optimizer | LRScheduler] = list(optimizers)
        # Every scheduler notes the initial rate in its optimizer, except one that follows a metric.
        if after_failure or any("initial_lr" in group for each in optimizers for group in _holders_of(each)):
            found += schedulers
        known = {id(reference()) for reference in self._owners}
        self._owners += [weakref.ref(each) for each in found if id(each) not in known]

    def _holders(self) -> Iterator[tuple[int, int, dict[str, object]]]:
        for number, reference in enumerate(self._owners):
            owner = reference()
            if owner is not None:
                for group, holder in enumerate(_holders_of(owner)):
                    yield number, group, holder

    def read(self) -> Values:
        """This does not sync the device."""
        values: Values = {}
        for number, group, holder in self._holders():
            for name, value in holder.items():
                if name == "lr" and isinstance(value, Tensor):
                    values[number, group, name] = _SavedTensor(value, HostCopy(value))
                elif name in _SETTINGS or (isinstance(value, _NUMBERS) and not isinstance(value, bool)):
                    values[number, group, name] = value
        return values

    def write(self, values: Values) -> None:
        holders = {(number, group): holder for number, group, holder in self._holders()}
        for (number, group, name), value in values.items():
            holder = holders.get((number, group), {})
            if isinstance(value, _SavedTensor):
                value.copy.write_to(value.tensor)
                holder[name] = value.tensor
            else:
                holder[name] = value

    def restore(self, batch: BatchSchedule) -> None:
        self.write(changes(self.read(), batch.start))

    def after_failure(self, batch: BatchSchedule) -> None:
        """The attempt may not have come to all of its changes, so only those that it has made are known."""
        batch.expected.append(changes(batch.start, self.read()))

    def between_microbatches(self, batch: BatchSchedule) -> None:
        """Each microbatch starts from the same settings, and all must leave the same."""
        batch.expected.append(self.read())
        self.restore(batch)

    def verify(self, batch: BatchSchedule) -> None:
        """Raises unless the batch's last run has left what the earlier ones did."""
        if not any(batch.expected):
            return
        now = self.read()
        for expected in batch.expected:
            problem = self.disagreement(expected, now)
            if problem:
                raise OutOfMemoryError(problem)

    def disagreement(self, earlier: Values, later: Values) -> str:
        """Describes a difference between what two runs of a step have left. It is empty if there is none."""
        for key, value in earlier.items():
            if key in later and not _are_equal(value, later[key]):
                number, _, name = key
                owner = type(self._owners[number]()).__name__
                return (
                    f"Cannot redo or split the step: one run of it has left {owner}'s {name!r} at {value}, "
                    f"and another at {later[key]}. Change the learning rate after the optimizer's step, "
                    "outside the training step."
                )
        return ""


def _holders_of(owner: Optimizer | LRScheduler) -> Sequence[dict[str, object]]:
    """Returns the dicts with the settings. A wrapper has none, and the optimizer inside it is found too."""
    if isinstance(owner, Optimizer):
        groups: Sequence[dict[str, object]] = vars(owner).get("param_groups", ())
        return groups
    return [vars(owner)]
