"""The remedy of moving the activations that autograd saves to the host, until backward needs them."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

from keepstep._remedies.base import Refusal, Remedy, Shortage
from keepstep._remedies.offloading.saved_tensors import HostRoom, SavedTensorHooks
from keepstep._report import in_units, say
from keepstep._step.manual_step import ManualStep
from keepstep._step.passes import PassRunner
from keepstep._step.plan import Plan
from keepstep._step.step import Step
from keepstep._step.window import Window
from keepstep._tree import inside_compiled


class Offloading(Remedy):
    """It owns the plan's `offloads_activations`."""

    suits_manual_steps = True

    def __init__(self) -> None:
        self._was_on = False
        self._room = HostRoom()

    def applies_to(self, step: Step) -> bool:
        return step.is_training

    def escalate(self, plan: Plan, shortage: Shortage) -> Plan | Refusal:
        if not plan.offloads_activations:
            return plan._replace(offloads_activations=True)
        if self._room.is_full:
            return Refusal(
                f"The host had room for only {in_units(self._room.granted)} of the saved activations."
            )
        return Refusal("Moving the saved activations to the host was not enough.")

    def announce(self, plan: Plan, shortage: Shortage) -> None:
        say(f"{shortage.headline} Redoing the batch with its activations on the host.")

    def applied(
        self, plan: Plan, step: Step, window: Window, passes: PassRunner
    ) -> AbstractContextManager[object]:
        if not plan.offloads_activations:
            return nullcontext()
        self._was_on = True
        self._room.is_full = False
        sees_writes = not inside_compiled(window.saver.modules)
        # An optimizer may change a weight between a manual step's forward and its backward.
        repeats_casts = not isinstance(step, ManualStep)
        return SavedTensorHooks(self._room, sees_writes, repeats_casts).installed()

    def relax(self, plan: Plan, passes: int) -> Plan | None:
        if not plan.offloads_activations:
            return None
        return plan._replace(offloads_activations=False)

    def metrics(self, plans: Mapping[str, Plan], retries: int) -> dict[str, int]:
        if not self._was_on:
            return {}
        return {"offloading": plans["train"].offloads_activations}

    def summary(self, plans: Mapping[str, Plan]) -> str:
        if plans["train"].offloads_activations:
            return "Saved activations go to the host."
        return ""
