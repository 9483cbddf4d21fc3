"""What the check has found of one kind of step."""

from collections import defaultdict
from dataclasses import dataclass, field

from keepstep._step.readings import Path
from keepstep._step.rules import Rule
from keepstep._step.state.model.attributes import Key
from keepstep._step.state.outside.comparing import Cut
from keepstep._step.state.values import places

Rules = dict[Path, list[Rule]]  # for each value that a step gives, the likeliest first
Ratios = dict[Key, list[tuple[Key, Key]]]  # for an attribute, the pairs of which it may be the ratio

AT_ONE_SAMPLE = "it runs out of memory even at one sample"


class NotSplit(Exception):
    """The message ends the sentence "The batch is not split, because". It holds for the rest of the run."""

    is_lasting = True

    def copy(self) -> "NotSplit":
        """To be kept. A traceback would keep the step and its batch alive."""
        return type(self)(str(self))


class Undeclared(NotSplit):
    """The loss is not known, so a declaration would allow the split."""


class Unchecked(NotSplit):
    """The parts have set an attribute that they did not set when they were checked."""


class UncheckedOutside(Unchecked, Undeclared):
    """The same for state outside the model, which a declaration would let see each part."""


class NotThisBatch(NotSplit):
    is_lasting = False


class NoRoom(NotThisBatch):
    """A probe has run out of memory. Another remedy may make room for it."""


@dataclass
class Findings:
    weighting: Rule | None = None  # of the parts' losses. None until the step has been checked.
    is_known: bool = False  # whether each part must be seen to return a stock loss
    rules: Rules = field(default_factory=dict)
    joined: set[places.Path] = field(default_factory=set)  # outside the model
    running_on: set[places.Path] = field(default_factory=set)  # the other places that were seen to change
    unchecked: Cut | None = None  # what the last parts left elsewhere
    unrepeatable: set[places.Path] = field(default_factory=set)  # where two runs of the same parts differed
    ratios: Ratios = field(default_factory=dict)
    generators: set[str] = field(default_factory=set)  # that draw once for a batch, as LayerDrop's does
    refuted: dict[Path, set[Rule]] = field(default_factory=lambda: defaultdict(set))  # by earlier batches
    obstacle: NotSplit | None = None  # to any split, for the rest of the run


def moves_state(state: str) -> str:
    return f"the step changes {state}, and would do so once for each part"
