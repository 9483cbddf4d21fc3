"""Acts on a step that some rank has found not to be finite: it looks for the source, and warns or stops."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from keepstep._errors import NonFiniteError
from keepstep._guards.health_check.model_state import ModelState
from keepstep._guards.health_check.tracing import PastStep, trace, trace_and_undo
from keepstep._report import listing, rank_table, warn, with_argument
from keepstep._step import Host, Runner
from keepstep._unsaveable import refuse_to_save

# Only so many of the updates that the engine drops are traced and told of, because each costs a step.
_DROPS_TO_TELL = 10
_NOT_SEARCHED = (
    "The step could not be run again to find the module, as when it uses an iterator or a queue, moves "
    "weights or trains a second model."
)


class Finding(NamedTuple):
    """What one rank has found wrong with one optimizer step."""

    # This is why the run must stop. It is empty if the run can go on.
    problem: str
    # There is a line for each batch whose loss is not finite.
    losses: tuple[str, ...] = ()
    # This lists the parameters whose gradient is not finite.
    gradients: str = ""
    # The fault has come back in step after step, so leaving out a batch would not help.
    is_lasting: bool = False
    # The engine has dropped the update, and not for a loss scale that is too high.
    is_dropped: bool = False


class Diagnosis:
    """All ranks call each method together, with the same findings, and all warn or raise alike."""

    def __init__(self, host: Host, runner: Runner) -> None:
        self._host = host
        self._runner = runner
        self._state = ModelState(host, runner.topology.engine)
        self._has_warned_of_loss = False
        self._drops_told = 0

    def act_on(self, past: PastStep, findings: Mapping[int, Finding]) -> None:
        """`findings` has an entry for each rank that has found something."""
        rows = {rank: finding.losses[0] for rank, finding in findings.items() if finding.losses}
        past.mend_buffers()
        fatal = [finding for finding in findings.values() if finding.problem]
        if fatal:
            self._stop_at(past, fatal[-1], rows)
        elif any(finding.is_dropped for finding in findings.values()):
            self._tell_of_drop(past, rows)
        elif not self._has_warned_of_loss:
            self._has_warned_of_loss = True
            first = min(rows)
            warn(f"On rank {first}, in {rows[first]}.")

    def stop_if_spoilt(self) -> None:
        if self._is_spoilt():
            self._stop(f"The model is no longer finite at step {self._host.step_count()}.", [])

    def _is_spoilt(self) -> bool:
        """Tells whether the model has ceased to be finite on any rank."""
        return self._runner.coordinator.any(bool(self._state.spoilt()))

    def _tell_of_drop(self, past: PastStep, rows: dict[int, str]) -> None:
        if self._drops_told == _DROPS_TO_TELL:
            return
        self._drops_told += 1
        problem = f"The gradient at step {past.count} is not finite."
        if self._is_spoilt():
            self._stop_at(past, Finding(problem), rows)

        has_search_failed = False
        if past.can_be_replayed():
            traced = trace_and_undo(past, self._host, self._runner)
            if traced is None:
                has_search_failed = True
            else:
                rows = rows | traced

        lines = [f"{problem} DeepSpeed has dropped the update, and the run goes on."]
        if rows:
            lines.append(rank_table(rows))
        if has_search_failed:
            lines.append(_NOT_SEARCHED)
        if self._drops_told == _DROPS_TO_TELL:
            lines.append("Later drops are not told of.")
        warn("\n".join(lines))

    def _stop_at(self, past: PastStep, finding: Finding, rows: dict[int, str]) -> NoReturn:
        # It stays None if the batches cannot be run again, and is empty if they were finite this time.
        traced = None
        if past.can_be_replayed():
            traced = trace(past, self._host, self._runner)
            past.mend_buffers()
        if traced:
            rows = rows | traced

        lines = []
        if rows:
            lines.append(rank_table(rows))
        if traced == {}:
            lines.append("It did not come back when the batches were run again.")
        if finding.gradients and not traced:
            lines.append(f"From the last module back, it is in {finding.gradients}.")

        advice = ""
        passes = self._runner.passes
        if traced and passes.can_skip and not (passes.skips_non_finite or finding.is_lasting):
            advice = f"To leave out such batches, use {with_argument('lockstep', 'skip_non_finite', 'True')}."
        self._stop(finding.problem, lines, advice)

    def _stop(self, problem: str, details: Sequence[str], advice_if_clean: str = "") -> NoReturn:
        """Raises an error that says what has become of the model, after all ranks have looked at theirs."""
        of_each_rank = self._runner.coordinator.gather(self._state.spoilt(with_all_buffers=True))
        spoilt = list(dict.fromkeys(name for names in of_each_rank for name in names))
        advice = self._state.advice()
        if spoilt:
            fact = f"There is NaN or infinity in {listing(spoilt, 3)}"
            refuse_to_save(self._host.wrapped(), f"{fact}, so keepstep does not let the model be saved.")
            headline = f"{problem} {fact}. Resume from a checkpoint."
        else:
            headline = f"{problem} It has not reached the weights."
            if not advice:
                advice = advice_if_clean
        lines = [headline, *details]
        if advice:
            lines.append(advice)
        raise NonFiniteError("\n".join(lines))
