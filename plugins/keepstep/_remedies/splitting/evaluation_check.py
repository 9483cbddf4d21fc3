"""The check before an evaluation's batch is split. All that the step gives must follow from its parts."""

from functools import partial

from keepstep._integrations.stock_models import Weight
from keepstep._remedies.splitting.comparing import CutComparer, without_rule
from keepstep._remedies.splitting.counts import rule_of
from keepstep._remedies.splitting.history import SplitRules
from keepstep._remedies.splitting.obstacles import Lasts, Obstacle, run_probes
from keepstep._step.rules import Rule


def check_evaluation(comparer: CutComparer, stock_weight: Weight | None) -> SplitRules | Obstacle:
    """There is a `stock_weight` if the step is the trainer's own, whose rows are independent. Collective."""
    rule = Rule("mean")
    slack = 1
    if stock_weight:
        rule = rule_of(stock_weight)
        # A GPU's rounding must not end such a run, as it could in a difference of scores.
        slack = 10
    found = comparer.compare(rule, slack)
    if isinstance(found, Obstacle):
        if found.is_lack_of_memory:
            return _with_one_sample(comparer, rule, is_stock=stock_weight is not None)
        return found

    names = [comparer.name_of(path) for path in without_rule(found.rules) + found.unsettled]
    names += comparer.outside.unjoined
    reason = ""
    if names:
        advice = _advice(comparer, comparer.limit())
        reason = f"{names[0]} does not follow from its values for the parts. {advice}"
    if reason := comparer.probes.first_of_all(reason):
        return Obstacle(reason, Lasts.BATCH)
    return comparer.split_rules(rule, found.rules)


def _with_one_sample(comparer: CutComparer, rule: Rule, is_stock: bool) -> SplitRules | Obstacle:
    """No part with two halves fits, so only a step that needs no comparison can be split."""
    probes = comparer.probes
    if obstacle := run_probes(probes, partial(_probe_one_sample, comparer)):
        return obstacle
    if probes.ranks.any(comparer.cutter is not None and not is_stock):
        reason = f"only one sample fits, so no second cut can check it. {_advice(comparer, 1)}"
        return Obstacle(reason, Lasts.ATTEMPT)
    comparer.outside.give_up()
    return comparer.split_rules(rule, {})


def _probe_one_sample(comparer: CutComparer) -> None:
    if comparer.cutter:
        first, _ = comparer.cutter.ends(1)
        comparer.probes.read(first.batch, has_noise=True)


def _advice(comparer: CutComparer, samples: int) -> str:
    return f"Set {comparer.probes.step.spec.splitting.batch_size_option} to {samples}"
