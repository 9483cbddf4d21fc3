"""The first remedy: running a batch once more as it was."""

from keepstep._remedies.base import Refusal, Remedy, Shortage
from keepstep._report import say
from keepstep._step import Plan


class Retrying(Remedy):
    """The failed attempt's memory has been freed and the cache emptied, which cures fragmentation."""

    suits_manual_steps = True

    def escalate(self, plan: Plan, shortage: Shortage) -> Plan | Refusal:
        # An attempt with any other remedy has been such a retry too.
        if not shortage.is_first:
            return Refusal("A retry with an empty cache failed too.")
        return plan

    def announce(self, plan: Plan, shortage: Shortage) -> None:
        say(f"{shortage.headline} Redoing the batch with an empty cache.")
