"""The check before a training batch is split. It can refute a claim on the loss, but never makes one."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from keepstep._remedies.splitting.comparing import CutComparer, without_rule
from keepstep._remedies.splitting.declarations import Claim
from keepstep._remedies.splitting.history import Rules, SplitRules
from keepstep._remedies.splitting.obstacles import Lasts, Obstacle, moves_state, run_probes
from keepstep._remedies.splitting.stock_loss import StockLossObserver
from keepstep._remedies.splitting.tokens import Labels
from keepstep._report import listing, warn
from keepstep._step.pass_values import LOSS, Path
from keepstep._step.rules import Rule
from keepstep._step.step import Microbatch

_COUPLED = (
    "its parts do not add up to {}, as {}. Its rows depend on each other, or it is a mean over another count"
)
_NO_LABELS = 'weight="tokens" finds no labels in the batch. Name them with weight=TokenCount(field=...)'


def check_training(comparer: CutComparer, claims: Sequence[Claim]) -> SplitRules | Obstacle:
    """Returns the rules by the first claim that holds. Collective."""
    obstacles = []
    for claim in claims:
        found = _check_claim(comparer, claim)
        if isinstance(found, SplitRules):
            return found
        obstacles.append(found)
    # A user who has declared the loss learns little from hearing that it is no stock loss.
    for claim, obstacle in zip(claims, obstacles, strict=True):
        if not claim.is_stock_loss:
            return obstacle
    return obstacles[0]


def _check_claim(comparer: CutComparer, claim: Claim) -> SplitRules | Obstacle:
    """Tests the loss first, and then all else that the step changes or reports. Collective."""
    rule: Rule | Obstacle | None = claim.rule
    if rule is None:
        rule = _observed_rule(comparer, claim)
    if isinstance(rule, Obstacle):
        return rule
    found = comparer.compare(rule, slack=1)
    if isinstance(found, Obstacle):
        if not found.is_lack_of_memory:
            return found
        # A check that does not fit has found nothing against the split.
        found = comparer.give_up()
    if comparer.probes.ranks.any(comparer.refutes(rule)):
        return Obstacle(_COUPLED.format(rule, claim.says))

    rules: Rules = found.rules | {path: [] for path in found.unsettled if path[0] in ("set", "added")}
    rules = {path: _by_likelihood(own, rule) for path, own in rules.items()}
    lacking = without_rule(rules)
    if obstacle := _obstacle_in_state(comparer, claim, lacking):
        return obstacle
    if obstacle := _obstacle_in_outputs(comparer, lacking + found.unsettled):
        return obstacle
    if comparer.history.passed is None:
        _warn_of_inexact_values(comparer, lacking)
    split_rules = comparer.split_rules(rule, rules | {LOSS: [rule]})
    return replace(split_rules, needs_stock_loss=claim.is_stock_loss)


def _by_likelihood(rules: list[Rule], of_loss: Rule) -> list[Rule]:
    """A value that could be a mean over several counts is most likely one over the loss's."""
    if rules and rules[0].kind == of_loss.kind:
        return sorted(rules, key=lambda each: each != of_loss)
    return rules


def _obstacle_in_state(comparer: CutComparer, claim: Claim, lacking: list[Path]) -> Obstacle | None:
    """Looks among the values that follow no rule for one that a later batch may depend on. Collective."""
    probes = comparer.probes
    attributes = [comparer.name_of(path) for path in lacking if path[0] == "set"]
    if name := probes.first_of_all(next(iter(attributes), "")):
        return Obstacle(moves_state(name))
    # A declaration says that no later batch depends on any of the others.
    if not claim.is_stock_loss:
        return None
    names = list(comparer.outside.unjoined)
    lists = probes.saver.places_of_lists()
    for path in lacking:
        if path[0] == "lists" and path[1] in lists:
            names.append(str(lists[path[1]]))
        elif path[0] == "logged" and claim.follows_logs:
            names.append(comparer.name_of(path))
    if name := probes.first_of_all(next(iter(names), "")):
        return Obstacle(moves_state(name), needs_declaration=True)
    return None


def _obstacle_in_outputs(comparer: CutComparer, inexact: list[Path]) -> Obstacle | None:
    """A loop may go on to use what its step has returned, in any way. Collective."""
    names = []
    if comparer.probes.step.spec.splitting.needs_exact_outputs:
        names = [comparer.name_of(path) for path in inexact if path[0] == "outputs"]
    if name := comparer.probes.first_of_all(next(iter(names), "")):
        return Obstacle(
            f"{name} does not follow from its values for the parts. Return the rows that it is computed from"
        )
    return None


def _warn_of_inexact_values(comparer: CutComparer, lacking: list[Path]) -> None:
    """Nothing reads these values back, so they do not rule out the split."""
    names = list(dict.fromkeys(comparer.name_of(path) for path in lacking if path[0] != "outputs"))
    names += comparer.outside.unjoined
    if names:
        inexact = listing(names, 4)
        warn(f"The weights stay exact, but a split batch gives only its parts' values of: {inexact}.")


def _observed_rule(comparer: CutComparer, claim: Claim) -> Rule | Obstacle:
    """Probes which labels the step counts, or which stock loss it returns. Collective."""
    probes = comparer.probes
    own: list[Rule | Obstacle] = []
    obstacle = run_probes(probes, partial(_observe, comparer, claim, 2, own))
    if obstacle and obstacle.is_lack_of_memory:
        obstacle = run_probes(probes, partial(_observe, comparer, claim, 1, own))
    if obstacle:
        return obstacle
    everyones = [each for of_rank in probes.ranks.gather(own[-1:]) for each in of_rank]
    if not everyones:
        return Obstacle("the batch has only one sample", Lasts.BATCH)
    for each in everyones:
        if isinstance(each, Obstacle):
            return each
    return everyones[0]


def _observe(comparer: CutComparer, claim: Claim, units: int, found: list[Rule | Obstacle]) -> None:
    """Adds to `found` what a probe shows that is `units` times as large as the smallest part."""
    if not comparer.cutter:
        return
    probes = comparer.probes
    first, _ = comparer.cutter.ends(units * comparer.cutter.smallest)
    if claim.is_stock_loss:
        observer = StockLossObserver(first.batch)
        watching = observer.watching(probes.step, probes.saver.modules, probes.passes)
        probes.read_in_turn([Microbatch(first.batch)], has_noise=True, around=watching)
        if observer.rules:
            found.append(observer.rules[0])
        else:
            found.append(Obstacle(observer.reason, needs_declaration=True))
        return
    labels = Labels(first.batch)
    probes.read_in_turn([Microbatch(first.batch)], has_noise=True, around=labels)
    if count := labels.count():
        found.append(Rule("mean", count))
    else:
        found.append(Obstacle(_NO_LABELS, needs_declaration=True))
