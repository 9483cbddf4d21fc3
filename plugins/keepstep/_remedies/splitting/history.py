"""What the checks have found out about one kind of step."""

from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field

from keepstep._remedies.splitting.obstacles import Obstacle
from keepstep._step.pass_values import Path
from keepstep._step.rules import Rule
from keepstep._step.state.model.attributes import Key
from keepstep._step.state.outside.comparing import Cut
from keepstep._step.state.values import places

# The rules that each of a step's values may follow, with the likeliest first.
Rules = dict[Path, list[Rule]]
# For an attribute, the pairs of attributes of which it may be the ratio.
Ratios = dict[Key, list[tuple[Key, Key]]]


@dataclass(frozen=True)
class SplitRules:
    """How the parts make up one pass. It is the result of a check that has found no obstacle."""

    # How the parts' losses are weighted.
    weighting: Rule
    rules: Rules = field(default_factory=dict)
    ratios: Ratios = field(default_factory=dict)
    # The places outside the model that are joined by rules, and those that carry over from part to part.
    joined: Set[places.Path] = frozenset()
    running_on: Set[places.Path] = frozenset()
    # The generators that draw once for a batch, as LayerDrop's does. Each part must get the same draws.
    generators: set[str] = field(default_factory=set)
    # Whether each part must be seen to return a stock loss, since nothing else allows the split.
    needs_stock_loss: bool = False


@dataclass
class CheckHistory:
    """It lasts from one batch to the next, for the steps of one label that run the same code."""

    # These come from the latest check that has passed.
    passed: SplitRules | None = None
    # It rules out any split for the rest of the run.
    obstacle: Obstacle | None = None
    # Earlier batches have ruled these out, so that none can fit a later batch by chance.
    refuted: dict[Path, set[Rule]] = field(default_factory=lambda: defaultdict(set))
    # What the latest parts have changed outside the model, in places that no check has covered.
    unchecked: Cut | None = None
    # Two runs of the same parts have differed in these places, as they do in a time.
    unrepeatable: set[places.Path] = field(default_factory=set)
