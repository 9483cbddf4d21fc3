"""What says how a loss weights its rows, and the advice for a user whose loss is not declared."""

from typing import NamedTuple

from keepstep._integrations import stock_models
from keepstep._remedies.options import RemedyOptions
from keepstep._remedies.splitting.counts import TRAINERS, WEIGHT, rule_of
from keepstep._remedies.splitting.tokens import has_ignored_labels
from keepstep._step.host import Host
from keepstep._step.rules import Rule
from keepstep._step.step import Step
from keepstep._under_run import is_under_run

_HOW_TO_DECLARE = (
    "A split may be enough. Each of these lines allows one. It asserts that no sample's loss or gradient "
    "depends on another sample, and what its comment says. A wrong one trains wrongly:"
)
_ASSERTED = {
    "samples": "a mean in which every sample counts alike, whatever its length",
    "tokens": "a mean over the labels that are not ignored, as cross-entropy's is",
    "sum": "a sum over the samples",
}


class Claim(NamedTuple):
    """The user's, a trainer's or a stock model's word on a loss. A check can only refute it."""

    # It completes a message: "its parts do not add up to a sum, as weight= declares".
    says: str
    # It is None if a probe must first see which labels or which stock loss the step uses.
    rule: Rule | None = None
    is_stock_loss: bool = False
    # Whether a scheduler may read a logged value, which must then be exact too.
    follows_logs: bool = False


def is_declared(step: Step, options: RemedyOptions | None) -> bool:
    """A trainer with microbatches of its own declares, by its contract, that they add up."""
    if step.spec.splitting.microbatch_size:
        return True
    return options is not None and bool(options.weight or options.split)


def claims_on(step: Step, host: Host, options: RemedyOptions) -> list[Claim]:
    """Returns the most definite first."""
    claims = []
    if options.weight == "tokens":
        claims.append(Claim("weight= declares"))
    elif callable(options.weight):
        claims.append(Claim("weight= declares", Rule("mean", WEIGHT)))
    elif options.weight:
        claims.append(Claim("weight= declares", rule_of(options.weight)))
    if stock_models.found_in(host.model.modules()):
        follows_logs = host.follows_a_metric()
        claims.append(Claim("its stock loss should", is_stock_loss=True, follows_logs=follows_logs))
    if options.weight:
        return claims
    if step.spec.splitting.microbatch_size:
        rule = Rule("mean")
        if step.spec.splitting.weight:
            rule = Rule("mean", TRAINERS)
        claims.append(Claim("the trainer weights it", rule))
    elif options.split:
        claims.append(Claim("split= declares unless there is a weight=", Rule("mean")))
    return claims


def how_to_declare(batch: object, host: Host) -> str:
    """Returns a line of code for each declaration, with the likeliest for this batch first."""
    weights = list(_ASSERTED)
    if has_ignored_labels(batch):
        weights.sort(key=lambda each: each != "tokens")
    lines = [_HOW_TO_DECLARE]
    for weight in weights:
        line = host.spec.advice.option.format(option=f'auto_microbatch={{"weight": "{weight}"}}')
        lines.append(f"    {line}  # The loss is {_ASSERTED[weight]}.")
    if is_under_run():
        line = f'auto_microbatch.weight = "{weights[0]}"'
        lines.append(f"In the file of keepstep run --config, the first of these is: {line}")
    return "\n".join(lines)
