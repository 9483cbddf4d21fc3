"""AutoMicrobatch: the sizes of a run, what is said of them, and how they are saved."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from keepstep._distributed.coordinator import GroupCoordinator
from keepstep._distributed.failures import is_out_of_memory
from keepstep._engines.base import Engine
from keepstep._errors import OutOfMemoryError, UnsupportedError
from keepstep._report import listing, say, warn, with_argument
from keepstep._settings import Origin
from keepstep._step.fields import fields, path_to, tensors
from keepstep._step.sizing import Size, Split, Splitter, Weight
from keepstep._step.tasks import Task
from keepstep._suite import Guard, Run, Stage
from keepstep._tree import named_paths

_LOOPS = ("train", "eval")


class AutoMicrobatch(Guard):
    communicates = True

    def __init__(
        self,
        run: Run,
        origin: Origin,
        split: Split | None = None,
        weight: Weight | None = None,
        grow_after: int | None = None,
        vote_each_collective: bool = False,
    ) -> None:
        super().__init__(run, origin)
        self.splitter = Splitter(split, weight)
        self.sizes: dict[str, Size] = defaultdict(lambda: Size(grow_after=grow_after))
        self._vote_each_collective = vote_each_collective
        self._loaded: object = None
        self._hardware: dict[str, int] = {}
        self._has_warned = False

    def check(self, engine: Engine, training: bool) -> None:
        if training:
            engine.check_splitting()
            if any(
                hasattr(parameter, "_in_backward_optimizers") for parameter in self.run.model.parameters()
            ):
                raise UnsupportedError("an optimizer that steps during backward cannot be undone.")

    def stage_started(self, stage: Stage) -> None:
        coordinator = stage.coordinator
        if isinstance(coordinator, GroupCoordinator):
            coordinator.votes_before_collectives = self._vote_each_collective
        stage.splitter, stage.sizes, stage.runs_steps = self.splitter, self.sizes, True
        stage.stepper.on_shrink = self._on_shrink
        memory = min(coordinator.exchange([_device_memory(coordinator.device)]))[0]
        self._hardware = {"world_size": coordinator.size, "device_memory_gib": memory}
        saved = zip(*coordinator.exchange(self._saved_sizes()), strict=True)
        for loop, values in zip(_LOOPS, saved, strict=True):
            if any(values):
                size = self.sizes[loop].value = min(filter(None, values))
                say(f"AutoMicrobatch: resuming at a microbatch size of {size} for {loop}.")

    def state(self) -> dict[str, Any] | None:
        """The checkpoint's entry, in plain types that load anywhere. None before the run has started."""
        if not self._hardware:
            return None
        sizes = {loop: self.sizes[loop].value for loop in _LOOPS}
        return sizes | self._hardware

    def load(self, state: object) -> None:
        self._loaded = state

    def _saved_sizes(self) -> list[int]:
        """0 for a size that is unknown, or was found on other hardware."""
        saved, self._loaded = self._loaded, None
        if not isinstance(saved, Mapping) or any(
            saved.get(key) != value for key, value in self._hardware.items()
        ):
            return [0] * len(_LOOPS)
        return [saved.get(loop) or 0 for loop in _LOOPS]

    def _on_shrink(self, task: Task, training: bool, batch: Any) -> None:
        loop = "training" if training else "evaluation"
        say(f"AutoMicrobatch: out of memory in {loop}. Redoing the batch in parts of {task.size.value}.")
        if training and not self._has_warned:
            self._has_warned = True
            self._warn_of_differences(task, batch)

    def _warn_of_differences(self, task: Task, batch: Any) -> None:
        integers = (torch.int16, torch.int32, torch.int64)
        ignoring = [path for path, t in tensors(batch) if t.dtype in integers and bool((t == -100).any())]
        if ignoring and task.splitter.weight is None:
            warn(
                f"{listing(ignoring)} has ignored labels (-100), but the parts of a batch are weighted "
                "by samples. For a loss that is a mean over tokens, weight them by their labels.\n"
                f"  If the model shifts its labels (causal): {_weighting(batch, ignoring[0], True)}\n"
                f"  Otherwise: {_weighting(batch, ignoring[0], False)}"
            )
        paths = named_paths(self.run.model)
        if norms := [name for name, module in paths if isinstance(module, _BatchNorm) and module.training]:
            warn(f"BatchNorm now sees smaller batches, so results will differ: {listing(norms)}.")


def _weighting(batch: Any, labels: str, shifted: bool) -> str:
    """`labels` is a path, such as batch['labels']. TokenCount reaches only the fields at the top."""
    weight = f"lambda batch: ({labels}{'[..., 1:]' * shifted} != -100).sum()"
    for key in fields(batch) or ():
        if path_to("batch", batch, key) == labels:
            weight = f"keepstep.TokenCount({key!r}, shifted={shifted})"
    return with_argument("auto_microbatch", "weight", weight)


@contextmanager
def optimizer_step() -> Iterator[None]:
    """Around the update of the weights, which can be neither undone nor split."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            "Out of memory in optimizer.step, or elsewhere past the point of no return. A smaller microbatch "
            f"cannot help, and the weights may be partly updated: resume from a checkpoint. {error}"
        ) from error


def _device_memory(device: torch.device) -> int:
    """In whole GiB, because equal machines differ in what they reserve."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        return round(float(total * torch.cuda.get_per_process_memory_fraction(device)) / 2**30)
    return (
        round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30)
        if hasattr(os, "sysconf")
        else 0
    )
