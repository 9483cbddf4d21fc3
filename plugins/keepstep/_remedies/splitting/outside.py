"""Decides how a split's parts leave the user's state outside the model as the whole batch would.

An object whose values all follow rules is joined by those. Any other runs on from part to part, as a
histogram does, and must then come out the same for two cuts.
"""

from collections.abc import Callable
from functools import partial

from keepstep._remedies.splitting.agreement import Agreement
from keepstep._remedies.splitting.obstacles import Obstacle, run_probes
from keepstep._step import pass_values
from keepstep._step.probes import Probes
from keepstep._step.state.values.places import Path
from keepstep._step.step import Microbatch

# It gives two cuts of the batch, or none on a rank that only keeps in step.
Cuts = Callable[[], list[list[Microbatch]]]


def outside_place(path: pass_values.Path) -> Path | None:
    """Returns the place outside the model that a value of a probe comes from, if it comes from one."""
    if path[0] in ("set", "added") and len(path) > 1 and isinstance(path[1][1], Path):
        return path[1][1]
    return None


class OutsideCheck:
    """Its public fields hold the result of the latest `run`."""

    def __init__(self, probes: Probes) -> None:
        # These places are joined by rules. An object stands for all of its places.
        self.joined: set[Path] = set()
        self.running_on: set[Path] = set()
        # These are the names of the places that cannot be made to come out as for the whole batch.
        self.unjoined: list[str] = []
        self._probes = probes
        # The two cuts have left different values in these places.
        self._by_cut: set[Path] = set()
        self._overwritten: list[Path] = []

    def watch(self, stage: Callable[[], None]) -> None:
        """Runs the check's first stage. Looking at unsaved state takes memory, so it is a part of that."""
        outside = self._probes.saver.outside
        outside.begin_check()
        stage()
        self._overwritten = list(outside.overwritten())

    def run(
        self, changed: set[Path], without_rule: set[Path], cuts: Cuts, agreement: Agreement
    ) -> Obstacle | None:
        """`changed` has the places for which rules were sought. Collective."""
        probes = self._probes
        self.joined = {path.holder for path in changed} - {path.holder for path in without_rule}
        self.running_on = set()
        self.unjoined = []
        every = [*changed, *probes.changed_outside, *self._overwritten]
        if not probes.ranks.any(not all(path.is_in(self.joined) for path in every)):
            return None
        while True:
            if obstacle := run_probes(probes, partial(self._compare, cuts, agreement)):
                return obstacle
            # A meter's latest value is one. Joining it may change the others, so they are compared again.
            with_rule = self._by_cut & (changed - without_rule)
            if not probes.ranks.any(bool(with_rule)):
                return None
            self.joined |= with_rule

    def give_up(self) -> None:
        """Is called if the check does not fit in memory, so that no place is known to be exact."""
        self.joined = set()
        changed = self._probes.changed_outside.items()
        self.unjoined = [str(path) for path, is_note in changed if not is_note]

    def _compare(self, cuts: Cuts, agreement: Agreement) -> None:
        """Lets the places that are not joined run on through both cuts, and notes where they differ."""
        self._by_cut = set()
        self.unjoined = []
        found = cuts()
        if not found:
            return
        parts, halves = (self._probes.read_cut(cut, self.joined) for cut in found)
        self._by_cut = parts.differences(halves, agreement.rounding, agreement.may_flip)
        after = {**parts.after, **halves.after}
        self.running_on = set(after)
        results = {path for path in self._by_cut if not after[path].is_note}
        if results:
            again = self._probes.read_cut(found[0], self.joined)
            results -= parts.unrepeatable(again, self._probes.saver.device)
        self.unjoined = sorted(map(str, results))
