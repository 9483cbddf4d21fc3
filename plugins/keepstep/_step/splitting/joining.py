"""Makes the parts of a pass leave behind what the one pass would have left."""

from collections.abc import Callable
from typing import Any

import torch

from keepstep._step import places
from keepstep._step.attributes import Key
from keepstep._step.interface import Microbatch, Result, Step
from keepstep._step.lists import Collections
from keepstep._step.merging import Outcome, merged
from keepstep._step.random_state import RandomState
from keepstep._step.readings import of_attributes
from keepstep._step.rules import Rule
from keepstep._step.splitting.findings import Findings, NotSplit, Unchecked, moves_state
from keepstep._step.window import Window


class Joining:
    """Each part starts from the same attributes and sums, and from the same state of some generators."""

    def __init__(self, findings: Findings) -> None:
        self._generators = findings.generators
        self._rules = findings.rules
        self._checked = {path[1] for path in self._rules if path[0] == "set"}

    def run(self, run: Callable[..., Result], window: Window, step: Step, microbatch: Microbatch) -> Result:
        if not (part := microbatch.part):
            return run(window, step, microbatch)
        if part.is_first:
            self._begin(window, step)
        else:
            self._random.restore(self._generators)
            self._attributes.restore()
            sums = self._start["sums"].items()
            self._effects.set_sums({key: value for key, value in sums if self._is_no_sum(("sums", key))})
        before = self._effects.mark()
        result = run(window, step, microbatch)
        added = self._effects.added_since(before)
        own = {
            kind: {key: value for key, value in each.items() if self._is_no_sum((kind, key))}
            for kind, each in added.items()
        }
        self._added.append(Outcome.of(own, microbatch))
        self._set.append(Outcome.of(of_attributes(self._attributes, self._checked), microbatch))
        if edited := self._collections.edited():
            raise NotSplit(moves_state(f"the collection {edited}"))
        if part.is_last:
            self._effects.replace_added(self._start, merged(self._added))
            self._join_attributes()
        return result

    def _begin(self, window: Window, step: Step) -> None:
        saver = window.saver
        self._effects = saver.side_effects(step.metrics)
        self._random = RandomState(saver.device)
        outside = {name.holder for _, name in self._checked if isinstance(name, places.Path)}
        self._attributes = saver.attributes_and_items(outside)
        self._collections = Collections(saver.keepers)
        self._start = self._effects.mark()
        self._added: list[Outcome] = []
        self._set: list[Outcome] = []

    def _is_no_sum(self, path: tuple[str, object]) -> bool:
        """Sums and rows add up by themselves. A mean of the loss, or a count of batches, does not."""
        rule = next(iter(self._rules.get(path, ())), Rule("sum"))
        return rule.kind not in ("sum", "rows") and path[0] != "extremes"

    def _join_attributes(self) -> None:
        keys = dict.fromkeys(key for each in self._set for key in each.value["set"])
        self._attributes.set({key: self._joined(key) for key in keys})

    def _joined(self, key: Key) -> Any:
        added, values = (
            [each._replace(value=each.value[kind][key]) for each in self._set if key in each.value[kind]]
            for kind in ("added", "set")
        )
        if isinstance(key[1], places.Path) and len(values) < len(self._set):
            # Only some parts have set it, as they do a dict's entry for one sample or one token.
            if len(added) == len(values):
                return values[0].value + sum(each.value for each in added[1:])
            return values[-1].value
        if self._rules.get(("added", key)) and len(added) == len(self._set):
            # The first part's value less its own share is the old one, in the type and place of the new.
            before = values[0].value - added[0].value
            # From zero, the check could not tell adding the rows' count from setting it.
            is_set_to_a_sum = any(rule.kind in ("sum", "total") for rule in self._rules.get(("set", key), ()))
            if not (is_set_to_a_sum and torch.as_tensor(before).any()):
                return before + merged(added, ("added", key))
        elif len(values) == len(self._set):
            if key in self._checked:
                return merged(values, ("set", key))
            if all(isinstance(each.value, bool | str) and each.value == values[0].value for each in values):
                return values[0].value
        raise Unchecked(moves_state(f"the attribute {self._attributes.label(key)}"))
