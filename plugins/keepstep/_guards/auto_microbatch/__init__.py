"""AutoMicrobatch: the sizes of a run, what is said of them, and how they are saved."""

import os
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from keepstep._engines.topology import Topology
from keepstep._errors import UnsupportedError
from keepstep._guards.base import Guard
from keepstep._guards.entry import is_count
from keepstep._patching import replaced
from keepstep._report import listing, say, warn, with_argument
from keepstep._step import Runner, Shortage, Splitting
from keepstep._step.batches import fields, path_to, tensors
from keepstep._tree import named_paths

_LOOPS = ("train", "eval")


class AutoMicrobatch(Guard):
    communicates = runs_steps = True
    part = "microbatch"

    def set_up(self) -> None:
        self.splitting = Splitting(self.options, self._on_shrink)
        self._saved: dict[str, Any] = {}
        self._hardware: dict[str, int] = {}
        self._has_warned = False

    def check(self, topology: Topology, is_training: bool) -> None:
        topology.engine.check_reset(is_training)
        if is_training and any(hasattr(p, "_in_backward_optimizers") for p in self.host.model.parameters()):
            raise UnsupportedError("an optimizer that steps during backward cannot be undone.")

    def loop_started(self, runner: Runner) -> None:
        runner.remedies, coordinator = [self.splitting], runner.coordinator
        if self.options.vote_each_collective:
            runner.cleanup.enter_context(replaced(coordinator, "votes_before_collectives", True))
        memory = min(coordinator.exchange([_device_memory(coordinator.device)]))[0]
        self._hardware = {"world_size": coordinator.size, "device_memory_gib": memory}
        saved, self._saved = self._saved if self._hardware.items() <= self._saved.items() else {}, {}
        rows = coordinator.exchange([saved.get(loop) or 0 for loop in _LOOPS])
        for loop, values in zip(_LOOPS, zip(*rows, strict=True), strict=True):
            if any(values):
                size = self.splitting.sizes[loop].value = min(filter(None, values))
                say(f"AutoMicrobatch: resuming at a microbatch size of {size} for {loop}.")

    def save(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        sizes = {loop: self.splitting.sizes[loop].value for loop in _LOOPS}
        return self._hardware and sizes | self._hardware

    def is_whole(self, state: Any, checkpoint: dict[str, Any]) -> bool:
        return isinstance(state, dict) and all(size is None or is_count(size) for size in state.values())

    def load(self, state: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = state or {}

    def resumed_size(self, now: Any, saved: object, batch_size: object, world_size: object) -> Any:
        """For a trainer that saves its own microbatch size, beside these two. The size to go on with."""
        was_found_here = saved != batch_size and world_size in (None, self.host.world_size)
        if not (was_found_here and isinstance(saved, int) and 0 < saved < now):
            return now
        self.splitting.sizes["train"].limit = now
        say(f"AutoMicrobatch: resuming at the checkpoint's microbatch size, {saved}.")
        return saved

    def _on_shrink(self, shortage: Shortage, size: int) -> None:
        loop = "training" if shortage.step.is_training else "evaluation"
        say(f"AutoMicrobatch: out of memory in {loop}. Redoing the batch in parts of {size}.")
        if shortage.step.is_training and not self._has_warned:
            self._has_warned = True
            self._warn_of_differences(shortage.batch, bool(self.options.weight or shortage.step.weight))

    def _warn_of_differences(self, batch: Any, is_weighted: bool) -> None:
        integers = (torch.int16, torch.int32, torch.int64)
        ignoring = [path for path, t in tensors(batch) if t.dtype in integers and bool((t == -100).any())]
        if ignoring and not is_weighted:
            warn(
                f"{listing(ignoring)} has ignored labels (-100), but the parts of a batch are weighted "
                "by samples. For a loss that is a mean over tokens, weight them by their labels.\n"
                f"  If the model shifts its labels (causal): {_weighting(batch, ignoring[0], True)}\n"
                f"  Otherwise: {_weighting(batch, ignoring[0], False)}"
            )
        paths = named_paths(self.host.model)
        if norms := [name for name, module in paths if isinstance(module, _BatchNorm) and module.training]:
            warn(f"BatchNorm now sees smaller batches, so results will differ: {listing(norms)}.")


def _weighting(batch: Any, labels: str, shifted: bool) -> str:
    """`labels` is a path, such as batch['labels']. TokenCount reaches only the fields at the top."""
    weight = f"lambda batch: ({labels}{'[..., 1:]' * shifted} != -100).sum()"
    for key in fields(batch) or ():
        if path_to("batch", batch, key) == labels:
            weight = f"keepstep.TokenCount({key!r}, shifted={shifted})"
    return with_argument("auto_microbatch", "weight", weight)


def _device_memory(device: torch.device) -> int:
    """In whole GiB, because equal machines differ in what they reserve."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return round(float(total * torch.cuda.get_per_process_memory_fraction(device)) / 2**30)
    pages = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    return round(pages / 2**30)
