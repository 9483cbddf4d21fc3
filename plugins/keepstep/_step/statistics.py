"""What keepstep has done in a run, for the trainer's logger and for the run's last lines."""

from collections.abc import Mapping

from keepstep._step.sizing import Size
from keepstep._step.stepper import Stepper


def metrics(stepper: Stepper, sizes: Mapping[str, Size], has_logged: bool) -> dict[str, float]:
    """Counts since the run began. Those that are still zero are left out."""
    found = {"retries": stepper.retries}
    if has_logged or stepper.retries or any(size.value != size.limit for size in sizes.values()):
        found |= {f"{loop}_microbatch_size": size.value or 0 for loop, size in sizes.items()}
    if hasattr(rules := stepper.rules, "scheduler") and hasattr(rules, "divergent_passes"):
        # Where all ranks agree, they still serve what an earlier pass had put in the plan.
        served = rules.scheduler.served if rules.divergent_passes or stepper.skipped_batches else 0
        found |= {"divergent_passes": rules.divergent_passes, "stand_ins": served}
        found |= {"skipped_batches": stepper.skipped_batches}
    return {f"keepstep/{name}": float(value) for name, value in found.items() if value}


def summary(stepper: Stepper, sizes: Mapping[str, Size]) -> list[str]:
    lines, rules = [], stepper.rules
    if stepper.retries:
        found = ", ".join(f"{size.value} for {loop}" for loop, size in sizes.items() if size.value)
        lines.append(
            f"Attempts redone: {stepper.retries}." + (f" Microbatch size: {found}." if found else "")
        )
    if hasattr(rules, "summary") and hasattr(rules, "divergent_passes") and rules.divergent_passes:
        lines.append(f"Lockstep: {rules.summary()}")
    if stepper.skipped_batches:
        lines.append(f"Batches for which a rank had no data or no loss: {stepper.skipped_batches}.")
    return lines
