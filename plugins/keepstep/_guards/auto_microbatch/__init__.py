"""AutoMicrobatch: the remedies of a run, and how what they have learnt is saved."""

import os
from functools import partial
from typing import Any

import torch

from keepstep._engines.topology import Topology
from keepstep._errors import UnsupportedError
from keepstep._guards.base import Guard
from keepstep._guards.entry import is_count
from keepstep._patching import replaced
from keepstep._remedies.head import HeadCutting
from keepstep._remedies.ladder import Ladder, Retrying
from keepstep._remedies.offloading import Offloading
from keepstep._remedies.optimizer_offloading import OptimizerOffloading
from keepstep._remedies.recomputing import Recomputing
from keepstep._remedies.splitting import InexactSplitting, Splitting
from keepstep._report import say
from keepstep._step import Runner
from keepstep._tree import ModuleTree, named_paths

_LOOPS = ("train", "eval")
_LEARNT = ("train_batch", "eval_batch", "recompute", "head", "offload", "inexact", "wait", "real")


class AutoMicrobatch(Guard):
    communicates = runs_steps = True
    part = "microbatch"

    def set_up(self) -> None:
        self.splitting = Splitting(self.host, self.options)
        self._recomputing = Recomputing(self.host.model)
        self._head = HeadCutting(self.host.model)
        self._offloading = Offloading()
        remedies = [
            Retrying(),
            self._recomputing,
            self._head,
            self.splitting,
            self._offloading,
            OptimizerOffloading(self.host),
            InexactSplitting(self.splitting, [self._recomputing, self._offloading]),
        ]
        self._ladder = Ladder(remedies, self.options)
        self._saved: dict[str, Any] = {}
        self._hardware: dict[str, int] = {}

    def check(self, topology: Topology, is_training: bool) -> None:
        topology.engine.check_reset(is_training)
        if is_training and any(hasattr(p, "_in_backward_optimizers") for p in self.host.model.parameters()):
            raise UnsupportedError("an optimizer that steps during backward cannot be undone.")

    def loop_started(self, runner: Runner) -> None:
        runner.ladder, coordinator = self._ladder, runner.coordinator
        runner.window.saver.weights.find = partial(self._weights, runner)
        if self.options.vote_each_collective:
            runner.cleanup.enter_context(replaced(coordinator, "votes_before_collectives", True))
        memory = min(coordinator.exchange([_device_memory(coordinator.device)]))[0]
        self._hardware = {"world_size": coordinator.size, "device_memory_gib": memory}
        saved, self._saved = self._saved if self._hardware.items() <= self._saved.items() else {}, {}
        rows = coordinator.exchange([saved.get(key) or 0 for key in (*_LOOPS, *_LEARNT)])
        if any(learnt := max(rows)):
            self._resume(dict(zip((*_LOOPS, *_LEARNT), learnt, strict=True)))

    def _weights(self, runner: Runner) -> dict[str, torch.Tensor]:
        names = ModuleTree(self.host.model).names
        for outsider in runner.window.saver.outsiders:
            names = {module: name for name, module in named_paths(outsider, type(outsider).__name__)} | names
        return runner.topology.engine.own_weights(names)

    def _resume(self, saved: dict[str, int]) -> None:
        for loop in filter(saved.get, _LOOPS):
            size = self.splitting.sizes[loop]
            size.value, size.batch, size.has_changed = saved[loop], saved[f"{loop}_batch"], True
            say(f"AutoMicrobatch: resuming at a microbatch size of {size.value} for {loop}.")
        self.splitting.sizes["train"].is_inexact = bool(saved["inexact"])
        self._ladder.is_shortage_real = bool(saved["real"])
        self._head.chunks["train"] = saved["head"]
        self._recomputing.count, self._offloading.is_on = saved["recompute"], bool(saved["offload"])
        if saved["recompute"]:
            say(f"AutoMicrobatch: resuming with {saved['recompute']} blocks recomputed.")
        if saved["head"]:
            say(f"AutoMicrobatch: resuming with the logits in {saved['head']} chunks.")
        if saved["offload"]:
            say("AutoMicrobatch: resuming with the saved activations on the host.")
        if saved["wait"] and not self.options.grow_after:
            self._ladder.paces["train"].wait = saved["wait"]

    def save(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        train, evaluation = (self.splitting.sizes[loop] for loop in _LOOPS)
        remedies = [self._recomputing.count, self._head.chunks["train"], self._offloading.is_on]
        wait = self._ladder.paces["train"].wait if train.value or any(remedies) else 0
        values = [
            train.value and train.batch,
            evaluation.value and evaluation.batch,
            *remedies,
            train.is_inexact,
            wait,
            self._ladder.is_shortage_real and (train.value or evaluation.value or any(remedies)),
        ]
        learnt = {key: int(value) for key, value in zip(_LEARNT, values, strict=True) if value}
        return self._hardware and {"train": train.value, "eval": evaluation.value} | learnt | self._hardware

    def has_learnt(self) -> bool:
        return any(map(self.save({}).get, (*_LOOPS, *_LEARNT)))

    def is_whole(self, state: Any, checkpoint: dict[str, Any]) -> bool:
        return isinstance(state, dict) and all(size is None or is_count(size) for size in state.values())

    def load(self, state: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = state or {}

    def resumed_size(self, now: Any, saved: object, batch_size: object, world_size: object) -> Any:
        """For a trainer that saves its own microbatch size, beside these two. The size to go on with."""
        was_found_here = saved != batch_size and world_size in (None, self.host.world_size)
        if not (was_found_here and isinstance(saved, int) and 0 < saved < now):
            return now
        size = self.splitting.sizes["train"]
        size.reference, size.shown, size.value, size.has_changed = now, saved, saved, True
        say(f"AutoMicrobatch: resuming at the checkpoint's microbatch size, {saved}.")
        return saved


def _device_memory(device: torch.device) -> int:
    """In whole GiB, because equal machines differ in what they reserve."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return round(float(total * torch.cuda.get_per_process_memory_fraction(device)) / 2**30)
    pages = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    return round(pages / 2**30)
