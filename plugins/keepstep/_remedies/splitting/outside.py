"""Decides how a split's parts leave the user's state outside the model as the whole batch would.

An object whose values all follow rules is joined by those. Any other runs on from part to part, as a
histogram does, and must then come out the same for two cuts.
"""

from collections.abc import Callable
from functools import partial

from keepstep._remedies.splitting.agreement import Agreement
from keepstep._step import readings
from keepstep._step.probes import Probes
from keepstep._step.state.values.places import Path
from keepstep._step.step import Microbatch

Cuts = Callable[[], list[list[Microbatch]]]  # two of them, or none on a rank that only keeps in step


def outside_place(path: readings.Path) -> Path | None:
    if path[0] in ("set", "added") and len(path) > 1 and isinstance(path[1][1], Path):
        return path[1][1]
    return None


class OutsideCheck:
    def __init__(self, probes: Probes, run_stage: Callable[[Callable[[], None]], None]) -> None:
        self.joined: set[Path] = set()  # places, and holders of which all are
        self.running_on: set[Path] = set()
        self.unjoined: list[str] = []  # the names of the places that depend on the cut
        self._probes = probes
        self._run_stage = run_stage
        self._by_cut: set[Path] = set()
        self._overwritten: list[Path] = []

    def watch(self, stage: Callable[[], None]) -> None:
        """Runs the check's first stage. Looking at unsaved state takes memory, so it is a part of that."""
        outside = self._probes.saver.outside
        outside.begin_check()
        stage()
        self._overwritten = list(outside.overwritten())

    def run(self, changed: set[Path], without_rule: set[Path], cuts: Cuts, agreement: Agreement) -> None:
        """`changed` has the places for which rules were sought. Collective."""
        probes = self._probes
        self.joined = {path.holder for path in changed} - {path.holder for path in without_rule}
        self.running_on = set()
        self.unjoined = []
        every = [*changed, *probes.changed_outside, *self._overwritten]
        if not probes.any(not all(path.is_in(self.joined) for path in every)):
            return
        while True:
            self._run_stage(partial(self._compare, cuts, agreement))
            # Such as a meter's latest value. Joining it may change the others, so they are compared again.
            with_rule = self._by_cut & (changed - without_rule)
            if not probes.any(with_rule):
                return
            self.joined |= with_rule

    def give_up(self) -> None:
        """If the check does not fit in memory."""
        self.joined = set()
        changed = self._probes.changed_outside.items()
        self.unjoined = [str(path) for path, is_note in changed if not is_note]

    def _compare(self, cuts: Cuts, agreement: Agreement) -> None:
        self._by_cut = set()
        self.unjoined = []
        if not (found := cuts()):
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
