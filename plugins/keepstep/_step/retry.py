"""The retry loop: one batch, from its first attempt to its result."""

from keepstep._step.attempt import Attempt
from keepstep._step.batch_run import BatchRun
from keepstep._step.manual_attempt import ManualAttempt
from keepstep._step.manual_step import ManualStep
from keepstep._step.plan import Remedies
from keepstep._step.step import Result


def run_until_done(batch_run: BatchRun, remedies: Remedies) -> Result:
    """Attempts the batch until it succeeds on all ranks. Collective.

    All ranks take the same branch in each round, since `ranks.attempt` ends in a vote. A healthy batch
    leaves in the first round. The loop raises on all ranks if a failure is fatal, or no remedy is left.
    """
    kind = Attempt
    if isinstance(batch_run.record.step, ManualStep):
        kind = ManualAttempt
    plan = remedies.first_plan
    while True:
        attempt = kind(batch_run, remedies, plan)
        failure = batch_run.ranks.attempt(attempt.run, batch_run.free_memory)
        if failure:
            # The window's gradients are lost with it, so the next attempt replays its earlier batches.
            batch_run.undo(failure)
            plan = remedies.escalate(plan, failure)
        elif attempt.result is None:
            # The plan would split a step that has not been checked yet, so no pass has run.
            plan = remedies.check(plan)
        else:
            return remedies.succeeded(plan, attempt.result)
