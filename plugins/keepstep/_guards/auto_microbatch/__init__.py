"""AutoMicrobatch: provides the remedies for out-of-memory, and keeps their plans in checkpoints."""

import os
from functools import partial

import torch

from keepstep._distributed import Coordinator
from keepstep._engines.topology import Topology
from keepstep._errors import UnsupportedError
from keepstep._guards.auto_microbatch.saved_plans import SavedPlans
from keepstep._guards.base import Checkpoint, Guard
from keepstep._guards.entry import is_count
from keepstep._remedies import Ladder, RemedyOptions
from keepstep._report import say
from keepstep._step import Runner
from keepstep._tree import ModuleTree, named_paths


class AutoMicrobatch(Guard):
    communicates = True
    runs_steps = True
    part = "microbatch"

    def set_up(self) -> None:
        given = self.options
        options = RemedyOptions(given.weight, given.split, given.allow_inexact_split, given.grow_after)
        self._ladder = Ladder(self.host, options)
        # The part that was loaded, until a loop starts and the ranks can agree on it.
        self._loaded: dict[str, int | None] = {}
        # It is set while a loop runs.
        self._ranks: Coordinator | None = None
        # A plan is worth keeping only for the hardware that it was found on.
        self._hardware: dict[str, int] = {}

    def check(self, topology: Topology, is_training: bool) -> None:
        topology.engine.check_reset(is_training)
        if is_training and any(hasattr(p, "_in_backward_optimizers") for p in self.host.model.parameters()):
            raise UnsupportedError("an optimizer that steps during backward cannot be undone.")

    def ladder(self) -> Ladder:
        return self._ladder

    def loop_started(self, runner: Runner) -> None:
        ranks = runner.coordinator
        runner.window.saver.weights.find = partial(self._weights, runner)
        if self.options.vote_each_collective:
            runner.cleanup.enter_context(ranks.voting_before_collectives())
        self._ranks = ranks
        runner.cleanup.callback(self._forget_loop)
        (memory,) = min(ranks.distinct([_device_memory(ranks.device)]))
        self._hardware = {"world_size": ranks.size, "device_memory_gib": memory}
        self._resume(ranks)

    def _forget_loop(self) -> None:
        self._ranks = None

    def _weights(self, runner: Runner) -> dict[str, torch.Tensor]:
        """Returns this rank's weights by name, with those of a step's modules besides the model."""
        names = ModuleTree(self.host.model).names
        for outsider in runner.window.saver.other_models:
            paths = named_paths(outsider, type(outsider).__name__)
            names = {module: name for name, module in paths} | names
        return runner.topology.engine.own_weights(names)

    def _resume(self, ranks: Coordinator) -> None:
        """A rank may have been given no part, or another one, so all take the largest. Collective."""
        own = SavedPlans()
        if self._hardware.items() <= self._loaded.items():
            own = SavedPlans.read(self._loaded)
        self._loaded = {}
        agreed = SavedPlans(*max(ranks.distinct(own)))
        if any(agreed):
            agreed.restore(self._ladder)

    def microbatch_size_resumed(self, configured: int, saved: int) -> None:
        plans = self._ladder.plans
        plans["train"] = plans["train"]._replace(microbatch_size=saved)
        self._ladder.splitting.resume_trainers_size(configured, saved)
        say(f"AutoMicrobatch: resuming at the checkpoint's microbatch size, {saved}.")

    def save(self, checkpoint: Checkpoint | None) -> dict[str, int | None] | None:
        if not self._hardware:
            return None
        plans = SavedPlans.of(self._ladder)
        if not any(plans):
            return {}
        return {**plans.write(), **self._hardware}

    def is_whole(self, state: object, checkpoint: Checkpoint) -> bool:
        return isinstance(state, dict) and all(value is None or is_count(value) for value in state.values())

    def load(self, state: dict[str, int | None] | None, checkpoint: Checkpoint | None) -> None:
        self._loaded = state or {}
        # A plain loop loads its state when it is running already.
        if self._ranks:
            self._resume(self._ranks)


def _device_memory(device: torch.device) -> int:
    """Returns whole GiB, because equal machines differ in what they reserve."""
    total = 0.0
    if device.type == "cuda":
        fraction = torch.cuda.get_per_process_memory_fraction(device)
        total = torch.cuda.get_device_properties(device).total_memory * fraction
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return round(total / 2**30)
