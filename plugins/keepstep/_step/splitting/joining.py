"""Makes the parts of a pass leave behind what the one pass would have left."""

from collections.abc import Callable, Container

from keepstep._step.interface import Microbatch, Result, Step
from keepstep._step.merging import Outcome, merged
from keepstep._step.random_state import RandomState
from keepstep._step.rules import Rule
from keepstep._step.window import Window


class Joining:
    """Each part starts from the same sums and from the same state of `generators`."""

    def __init__(self, generators: Container[str]) -> None:
        self._generators = generators

    def run(self, run: Callable[..., Result], window: Window, step: Step, microbatch: Microbatch) -> Result:
        if not (part := microbatch.part):
            return run(window, step, microbatch)
        if part.is_first:
            self._effects, self._random = (
                window.saver.side_effects(step.metrics),
                RandomState(window.saver.device),
            )
            self._start, self._added = self._effects.mark(), list[Outcome]()
        else:
            self._random.restore(self._generators)
            self._effects.set_sums(
                {k: v for k, v in self._start["sums"].items() if self._is_no_sum(("sums", k))}
            )
        self._rules, before = part.rules, self._effects.mark()
        result = run(window, step, microbatch)
        added = self._effects.added_since(before)
        own = {
            kind: {k: v for k, v in each.items() if self._is_no_sum((kind, k))}
            for kind, each in added.items()
        }
        self._added.append(Outcome.of(own, microbatch))
        if part.is_last:
            self._effects.replace_added(self._start, merged(self._added))
        return result

    def _is_no_sum(self, path: tuple[str, object]) -> bool:
        """Sums and rows add up by themselves. A mean of the loss, or a count of batches, does not."""
        return (
            next(iter(self._rules.get(path, ())), Rule("sum")).kind not in ("sum", "rows")
            and path[0] != "extremes"
        )
