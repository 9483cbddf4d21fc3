"""Takes one batch up the ladder: chooses a remedy after each failure, and probes what it would change."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import NoReturn

from keepstep._distributed import FailedAttempt, as_final, is_out_of_memory
from keepstep._errors import OutOfMemoryError
from keepstep._remedies.base import Checked, Remedy, Shortage
from keepstep._remedies.ladder import Choice, Exhausted, Ladder
from keepstep._remedies.shortages import Shortages
from keepstep._step import ManualStep, Microbatch, Plan, Result, Step
from keepstep._step.batch_run import BatchRun, Stage
from keepstep._step.probes import Probes
from keepstep._step.repeatability import refuse_hidden_state
from keepstep._step.state.outside.injection import is_injected, names_behind


class BatchRemedies:
    """It implements the retry loop's `Remedies`, whose docstrings describe the public methods."""

    def __init__(self, ladder: Ladder, shortages: Shortages, run: BatchRun) -> None:
        self._ladder = ladder
        self._shortages = shortages
        self._run = run
        self._window = window = run.window
        self._step = step = run.record.step

        self.first_plan = ladder.plans[step.label]
        self._applicable: list[Remedy] = []
        if step.spec.allows_remedies:
            self.first_plan = ladder.splitting.begin(self.first_plan, step)
            self._applicable = [each for each in ladder.remedies if each.applies_to(step)]
        if isinstance(step, ManualStep):
            self._applicable = [each for each in self._applicable if each.suits_manual_steps]
        self.can_help = bool(self._applicable)
        self._can_split = ladder.splitting in self._applicable
        options = ladder.options
        self.compares_losses = window.is_training and options is not None and not options.allow_inexact_split

        # What the ranks have agreed on after the latest failure.
        self._choice: Choice | None = None
        # Whether the user's own code has raised this rank's latest failure, as a test does.
        self._is_injected = False
        # Whether probes have shown that the step gives the same loss each time, and whether they needed
        # gradients for that.
        self._is_repeatable = False
        self._probes_need_grad = False

        shortages.progress.is_known = False
        window.saver.outside.puts_back_all = bool(ladder.is_shortage_real)
        if options and window.is_training and window.count == 2 and len(window.records) == 1:
            shortages.note_early_step(window, step.batch)

    # A healthy batch calls only the next four methods.

    def microbatches(self, plan: Plan, step: Step, batch: object) -> list[Microbatch] | None:
        if not self._can_split:
            return [Microbatch(batch)]
        return self._ladder.splitting.microbatches(plan, step, batch, self._run.ranks)

    @contextmanager
    def applied(self, plan: Plan, step: Step) -> Iterator[None]:
        with ExitStack() as around:
            for remedy in self._applicable:
                around.enter_context(remedy.applied(plan, step, self._window, self._run.passes))
            yield

    def succeeded(self, plan: Plan, result: Result) -> Result:
        ladder = self._ladder
        step = self._step
        if self._can_split:
            plan = ladder.splitting.with_batch_size(plan)
        plan = ladder.after_success(self._applicable, plan, step, self._run.pass_count)
        ladder.plans[step.label] = plan
        if step.spec.splitting.microbatch_size:
            return result._replace(microbatch_size=ladder.splitting.size_for_trainer(plan, step))
        return result

    def release(self) -> None:
        for remedy in self._applicable:
            remedy.release()

    def watching_pass(self) -> AbstractContextManager[object]:
        return self._shortages.progress.watching()

    def note_failure(self, error: BaseException) -> None:
        if not (self._ladder.options and is_out_of_memory(error)):
            return
        self._is_injected = is_injected(error)
        if self._is_injected:
            self._window.saver.outside.names_in_tests |= names_behind(error)
        self._shortages.note_failure(self._window)

    def escalate(self, plan: Plan, failure: FailedAttempt) -> Plan:
        plan = self._find_remedy(plan, failure)
        # What was seen of the failed pass must not be taken for the next attempt's.
        self._shortages.progress.is_known = False
        return plan

    def _find_remedy(self, plan: Plan, failure: FailedAttempt) -> Plan:
        run = self._run
        while True:
            # Choosing allocates, so it is an attempt itself, and can fail like any other.
            if another := run.ranks.attempt(partial(self._choose, plan, failure.out_of_memory)):
                failure = another
                run.undo(failure)
                continue
            if self._choice is None:
                # No rank has run out of memory. The attempt was invalid, and the next may need no remedy.
                return self.check(plan)
            plan, is_refused = self._probe(self._choice.plan, is_new=True)
            # A remedy that its probes refuse gives way to the next, and costs no attempt.
            if not is_refused:
                break
        if not run.retries:
            self._ladder.note_failed_batch(self._step)
        run.retries += 1
        return plan

    def _choose(self, plan: Plan, error: BaseException | None) -> None:
        """Sets `_choice`, or raises if the window cannot be redone. `error` is this rank's. Collective."""
        window = self._window
        ranks = self._run.ranks
        window.saver.outside.note_failure()
        record = window.running or self._run.record
        shortage = self._shortages.of(error, record, self._run)
        choice = self._ladder.choose(self._applicable, plan, shortage, ranks)
        # A rank that had enough memory goes on, and hears of its peer's error as of any other.
        if isinstance(choice, Exhausted) and error:
            self._raise_last_error(error, shortage, choice)

        has_run_out = ranks.any(error is not None)
        if has_run_out:
            self._ladder.is_shortage_real = not ranks.any(error is not None and self._is_injected)
        # A batch is also redone for other reasons, as for a gradient that is not finite.
        window.saver.outside.puts_back_all = self._ladder.is_shortage_real is not False
        # If a peer has run out and has no remedy, nothing is redone, and its error is the one to tell.
        if isinstance(choice, Choice) or not has_run_out:
            window.verify(error)
            window.watch_unsaved()

        # The ranks may have come to different batches of a replay. All probe the earliest.
        own_place = next(place for place, each in enumerate(window.records) if each is record)
        (earliest,) = min(ranks.distinct([own_place]))
        window.running = window.records[earliest]
        self._choice = None
        if isinstance(choice, Choice):
            self._choice = choice
            window.saver.outside.note_remedy()
            choice.remedy.announce(choice.plan, shortage)

    def _raise_last_error(self, error: BaseException, shortage: Shortage, exhausted: Exhausted) -> NoReturn:
        if not is_out_of_memory(error, certainly=True):
            raise as_final(error)
        if not self._ladder.options:
            raise OutOfMemoryError(f"{error}\nAutoMicrobatch would recover from it.") from error
        lines = [self._shortages.describe(shortage), "What was tried:"]
        lines += [f"  {reason}" for reason in exhausted.reasons]
        if isinstance(shortage.step, ManualStep):
            lines.append("  Neither the batch nor its logits are cut, because the step runs backward itself.")
        raise OutOfMemoryError("\n".join([*lines, str(error)])) from error

    def check(self, plan: Plan) -> Plan:
        if self._run.stage is Stage.FRESH:
            self._run.stage = Stage.PROBED
        return self._probe(plan, is_new=False).plan

    def _probe(self, plan: Plan, is_new: bool) -> Checked:
        """Has each remedy check the plan. It `is_new` if a remedy has just answered a failure. Collective."""
        run = self._run
        window = self._window
        record = window.running
        assert record is not None
        # The plan outlasts this batch, also if the user catches the error that ends it.
        self._ladder.plans[self._step.label] = plan
        if run.stage is Stage.UNDONE:
            # Going through the replay brings the state to the start of the batch that is probed.
            for each in window.replay():
                if each is record:
                    break
        if record.kept:
            record.step.batch = record.kept.batch

        probes = Probes(run, partial(self._applied_to_probes, plan))
        probes.with_grad = self._probes_need_grad
        splitting = self._ladder.splitting
        if self._can_split:
            probes.batch = splitting.first_pass(record.step, probes.batch)
            if is_new or splitting.will_probe(record.step):
                self._refuse_hidden_state(probes)
        is_refused = False
        for remedy in self._applicable:
            checked = remedy.check(plan, probes)
            plan = checked.plan
            is_refused |= checked.is_refused
        self._ladder.plans[self._step.label] = plan

        if problem := probes.first_of_all(window.lacking_copies()):
            run.give_up(OutOfMemoryError(problem))
        window.release_batches(window.records[:-1])
        if run.stage is Stage.UNDONE:
            window.rewind()
        return Checked(plan, is_refused)

    def _refuse_hidden_state(self, probes: Probes) -> None:
        """It runs once for a batch, before any other probe, since each moves the state that it looks for."""
        if self._is_repeatable or not self.compares_losses:
            return
        ends = partial(self._ladder.splitting.ends, probes.step)
        self._is_repeatable = refuse_hidden_state(probes, ends)
        self._probes_need_grad = probes.with_grad
        if self._is_repeatable:
            self._run.coarsest_rounding = probes.coarsest

    @contextmanager
    def _applied_to_probes(self, plan: Plan) -> Iterator[None]:
        with ExitStack() as around:
            around.enter_context(self._shortages.progress.watching_probes())
            for remedy in self._applicable:
                applied = remedy.applied_to_probes(plan, self._step, self._window, self._run.passes)
                around.enter_context(applied)
            yield
