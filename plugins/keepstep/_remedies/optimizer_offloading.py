"""The remedy of moving the optimizer's state to the host while a batch is evaluated."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from keepstep._distributed import wait_for_device
from keepstep._remedies import host_memory
from keepstep._remedies.base import Refusal, Remedy, Shortage
from keepstep._remedies.memory import optimizer_state, storages_of
from keepstep._report import in_units, say
from keepstep._step.host import Host
from keepstep._step.passes import PassRunner
from keepstep._step.plan import Plan
from keepstep._step.step import Step
from keepstep._step.window import Window


class OptimizerOffloading(Remedy):
    """The state is back after every batch, so no hook, signal handler or checkpoint ever misses it.

    Its storages are emptied and filled again, which keeps the views that an engine holds of them.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._was_on = False
        # Each emptied storage, with its bytes on the host.
        self._moved: list[tuple[torch.UntypedStorage, torch.Tensor]] = []

    def applies_to(self, step: Step) -> bool:
        return not step.is_training

    def _storages(self, window: Window) -> list[torch.UntypedStorage]:
        """Leaves out those that the state shares with a weight, which the evaluation needs."""
        device = window.saver.device
        if device.type == "cpu":
            return []
        weights = storages_of(window.saver.weights.find().values(), device)
        state = storages_of(optimizer_state(self._host, window.engine), device)
        return [each for key, each in state.items() if key not in weights and each.resizable()]

    def escalate(self, plan: Plan, shortage: Shortage) -> Plan | Refusal:
        if plan.offloads_optimizer:
            return Refusal("Moving the optimizer's state to the host was not enough.")
        size = sum(each.nbytes() for each in self._storages(shortage.window))
        if not size:
            return Refusal()
        if size > host_memory.spare_bytes():
            return Refusal(f"The host has no room for the {in_units(size)} of the optimizer's state.")
        return plan._replace(offloads_optimizer=True)

    def announce(self, plan: Plan, shortage: Shortage) -> None:
        self._was_on = True
        say(f"{shortage.headline} Redoing the batch with the optimizer's state on the host.")

    @contextmanager
    def applied(self, plan: Plan, step: Step, window: Window, passes: PassRunner) -> Iterator[None]:
        """After a failure the state stays away, as the attempt still holds its memory."""
        self._move_away(plan, window)
        yield
        self.release()

    @contextmanager
    def applied_to_probes(self, plan: Plan, step: Step, window: Window, passes: PassRunner) -> Iterator[None]:
        self._move_away(plan, window)
        yield

    def _move_away(self, plan: Plan, window: Window) -> None:
        if not plan.offloads_optimizer:
            return
        wait_for_device(window.saver.device)  # An update on another stream may still be writing to it.
        for storage in self._storages(window):
            if storage.nbytes() <= host_memory.spare_bytes():
                self._moved.append((storage, _as_bytes(storage).cpu()))
                storage.resize_(0)

    def release(self) -> None:
        while self._moved:
            storage, values = self._moved[-1]
            storage.resize_(len(values))
            _as_bytes(storage).copy_(values)
            self._moved.pop()

    def relax(self, plan: Plan, passes: int) -> Plan | None:
        if not plan.offloads_optimizer:
            return None
        return plan._replace(offloads_optimizer=False)

    def metrics(self, plans: Mapping[str, Plan], retries: int) -> dict[str, int]:
        if not self._was_on:
            return {}
        return {"optimizer_offloading": any(plan.offloads_optimizer for plan in plans.values())}


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
