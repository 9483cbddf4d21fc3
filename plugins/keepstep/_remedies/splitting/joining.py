"""Makes the parts of a pass leave behind what the one pass would have left."""

from collections.abc import Callable
from typing import Any

import torch

from keepstep._distributed import InvalidAttempt
from keepstep._remedies.splitting.history import CheckHistory
from keepstep._remedies.splitting.obstacles import Abandon, Obstacle, moves_state
from keepstep._remedies.splitting.ratios import holds
from keepstep._step.merging import PassValue, merged
from keepstep._step.pass_values import of_attributes
from keepstep._step.passes import PassHook
from keepstep._step.rules import Rule
from keepstep._step.state.model.attributes import Key
from keepstep._step.state.outside.comparing import Cut, is_note, numbers_in
from keepstep._step.state.rng.global_state import RandomState
from keepstep._step.state.saver import StateSaver
from keepstep._step.state.values import places
from keepstep._step.step import Microbatch, Result, Step
from keepstep._step.window import Window


class Joining(PassHook):
    """Joins each run of parts. A trainer with microbatches of its own has one for each of those."""

    def __init__(self, history: CheckHistory, is_declared: bool, abandon: Abandon) -> None:
        self._history = history
        self._is_declared = is_declared
        self._abandon = abandon
        self._parts: _PartsOfPass | None = None

    def around(self, run: Callable[[], Result], window: Window, step: Step, microbatch: Microbatch) -> Result:
        part = microbatch.part
        if part is None:
            return run()
        if part.is_first:
            # An evaluation needs no watching, since its every batch is checked.
            watches_outside = step.is_training and not self._is_declared
            self._parts = _PartsOfPass(window.saver, step, self._history, watches_outside, self._abandon)
        assert self._parts is not None
        if not part.is_first:
            self._parts.rewind()
        result = self._parts.run(run, microbatch)
        if part.is_last:
            self._parts.join()
        return result


class _PartsOfPass:
    """Each part starts from the same attributes and sums, and from the same state of some generators."""

    def __init__(
        self, saver: StateSaver, step: Step, history: CheckHistory, watches_outside: bool, abandon: Abandon
    ) -> None:
        assert history.passed is not None
        self._saver = saver
        self._outside = saver.outside
        self._history = history
        self._abandon = abandon
        self._split = history.passed
        self._rules = history.passed.rules
        # The check has seen the parts set these attributes.
        self._checked = {path[1] for path in self._rules if path[0] == "set"}

        self._effects = saver.side_effects(step.spec.metrics)
        self._random = RandomState(saver.device)
        self._attributes = saver.attributes_and_items(self._split.joined)
        self._outside_start = None
        if watches_outside:
            self._outside_start = saver.outside.save()
        self._collections = saver.save_collections()
        self._start = self._effects.mark()
        # What each part has added to metrics and lists, and what it has done to the attributes.
        self._added: list[PassValue] = []
        self._set: list[PassValue] = []

    def rewind(self) -> None:
        """Puts back what the last part has changed, but for the sums and lists that add up by themselves."""
        self._random.restore(self._split.generators)
        self._attributes.restore()
        sums = self._start["sums"].items()
        self._effects.set_sums({key: value for key, value in sums if self._is_no_sum(("sums", key))})

    def run(self, run: Callable[[], Result], microbatch: Microbatch) -> Result:
        """Runs one part, and keeps what it has changed."""
        before = self._effects.mark()
        result = run()
        added = {}
        for kind, values in self._effects.added_since(before).items():
            added[kind] = {key: value for key, value in values.items() if self._is_no_sum((kind, key))}
        self._added.append(PassValue.of(added, microbatch))
        changes = of_attributes(self._attributes, self._checked | self._split.ratios.keys())
        self._set.append(PassValue.of(changes, microbatch))
        if edited := self._collections.edited():
            self._abandon(Obstacle(moves_state(f"the collection {edited}")))
        return result

    def join(self) -> None:
        """Leaves the metrics, lists and attributes as one pass over all parts would have left them."""
        self._refuse_unchecked_outside()
        self._effects.replace_added(self._start, merged(self._added))
        self._join_attributes()

    def _is_no_sum(self, path: tuple[str, object]) -> bool:
        """Sums and rows add up by themselves. A mean of the loss, or a count of batches, does not."""
        rule = next(iter(self._rules.get(path, ())), Rule("sum"))
        return rule.kind not in ("sum", "rows") and path[0] != "extremes"

    def _join_attributes(self) -> None:
        keys = dict.fromkeys(key for each in self._set for key in each.value["set"])
        pairs = {}
        for key in keys:
            if pair := self._ratio_for(key):
                pairs[key] = pair
        values = {key: self._joined(key) for key in keys if key in self._checked or key not in pairs}
        ratios = {key: values[a] / values[b] for key, (a, b) in pairs.items() if values[b]}
        self._attributes.set(values | ratios)

    def _ratio_for(self, key: Key) -> tuple[Key, Key] | None:
        """Returns the pair whose ratio the attribute was after every part, if there is one."""
        for pair in self._split.ratios.get(key, ()):
            if all(holds(key, pair, each.value["set"]) for each in self._set):
                return pair
        return None

    def _refuse_unchecked_outside(self) -> None:
        """A later batch may depend on it. No probe has seen what a hook keeps of the gradients, for one."""
        if self._outside_start is None:
            return
        history = self._history
        earlier = history.unchecked
        history.unchecked = None
        after = {path: numbers_in(value) for path, value in self._unchecked_outside().items()}
        if not after:
            return
        self._outside.restore(self._outside_start)
        # Of a list, only what the parts have appended is compared.
        before = {path: each for path, each in self._outside.values(after).items() if type(each) is not list}
        cut = Cut.of(after, before)
        if earlier is None:
            history.unchecked = cut
            raise InvalidAttempt  # A second run shows which of them are times.
        history.unrepeatable |= cut.unrepeatable(earlier, self._saver.device)
        for path in after:
            if path not in history.unrepeatable:
                history.unchecked = cut
                self._abandon(Obstacle(moves_state(str(path)), needs_declaration=True, needs_check=True))
        raise InvalidAttempt

    def _unchecked_outside(self) -> dict[places.Path, object]:
        """Returns what the parts have changed outside the model, where the check has seen no change."""
        assert self._outside_start is not None
        history = self._history
        found = {
            path: value
            for path, value in self._outside.changes(self._outside_start).items()
            if not (path.is_in(self._split.joined) or path in self._split.running_on)
        }
        lists = self._saver.places_of_lists()
        for name, items in self._effects.added_since(self._start)["lists"].items():
            if name in lists and ("lists", name) not in self._rules:
                found[lists[name]] = items
        return {
            path: each for path, each in found.items() if not (path in history.unrepeatable or is_note(each))
        }

    def _of_parts(self, kind: str, key: Key) -> list[PassValue]:
        return [each._replace(value=each.value[kind][key]) for each in self._set if key in each.value[kind]]

    def _joined(self, key: Key) -> Any:
        """Returns the value that the whole batch would have left in an attribute."""
        added = self._of_parts("added", key)
        values = self._of_parts("set", key)
        # Rows that replace None are no total that began at zero.
        is_added_to = any(rule.kind != "rows" for rule in self._rules.get(("added", key), ())[:1])
        if is_added_to and len(added) == len(self._set):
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
        reason = moves_state(f"the attribute {self._attributes.label(key)}")
        self._abandon(Obstacle(reason, needs_check=True))
