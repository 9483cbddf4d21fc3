"""The remedy of recomputing: some units keep only their inputs, and run forward again in backward."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError

from keepstep._distributed import InvalidAttempt
from keepstep._patching import overridden, wrapped
from keepstep._remedies.base import Checked, Refusal, Remedy, Shortage
from keepstep._remedies.recomputing.calls import Call, Settings
from keepstep._remedies.recomputing.units import Unit, find_units
from keepstep._report import say
from keepstep._step.manual_step import ManualStep
from keepstep._step.passes import PassRunner
from keepstep._step.plan import Plan
from keepstep._step.probes import Probes
from keepstep._step.state.saver import StateSaver
from keepstep._step.step import Step
from keepstep._step.window import Window
from keepstep._tree import children, inside_compiled


class Recomputing(Remedy):
    """It owns the plan's `recomputed_blocks`, which counts units from the start of the model."""

    suits_manual_steps = True

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._units: list[Unit] = []
        # Why this rank cannot recompute, once an attempt has shown that.
        self._obstacle = ""
        # It is set once an attempt has shown that the model overwrites a unit's input.
        self._copies_inputs = False
        self._was_on = False
        # The batches since the plan last grew, and whether it has been relaxed since.
        self._batches = 0
        self._has_relaxed = False
        # Whether the plan has grown for the batch that is running.
        self._has_grown = False

    def applies_to(self, step: Step) -> bool:
        return step.is_training

    def escalate(self, plan: Plan, shortage: Shortage) -> Plan | Refusal:
        """The first try is an estimate, and the second for the same batch takes all units."""
        self._units = find_units(self._model)
        count = plan.recomputed_blocks
        total = len(self._units)
        if self._obstacle:
            return Refusal(f"Recomputing was refused: {self._obstacle}")
        if not total:
            return Refusal("The model has no blocks to recompute.")
        if count >= total:
            return Refusal(f"Recomputing all {total} blocks in backward was not enough.")
        blocks = shortage.progress.checkpointed
        if blocks and all(blocks.values()):
            return Refusal("Recomputing cannot help: the blocks are checkpointed already.")
        # What follows a manual step's first update gets no second try, so it is given all the room there is.
        if self._has_grown or isinstance(shortage.step, ManualStep):
            return plan._replace(recomputed_blocks=total)
        if self._has_relaxed:
            # One more was enough just now.
            return plan._replace(recomputed_blocks=count + 1)
        return plan._replace(recomputed_blocks=min(count + self._lacking(count, shortage), total))

    def _lacking(self, count: int, shortage: Shortage) -> int:
        """Estimates how many more units it should take. It adds a margin, since the next try takes all."""
        kept = len(self._units) - count
        progress = shortage.progress
        if progress.share < 1:
            # The last one that was entered did not fit, and the loss and backward need room too.
            fitted = max(0, len(progress.begun) - 1 - count)
            return kept - 2 * fitted // 3
        if shortage.room:
            # A loss makes several tensors like the one that failed, and backward then repeats one unit.
            return 1 + math.ceil(3 * shortage.requested * kept / shortage.used)
        return math.ceil(kept / 2)

    def announce(self, plan: Plan, shortage: Shortage) -> None:
        self._units = find_units(self._model)
        self._batches = 0
        self._has_relaxed = False
        self._has_grown = True
        blocks = f"{plan.recomputed_blocks} of {len(self._units)} blocks"
        say(f"{shortage.headline} Redoing the batch with {blocks} recomputed.")

    def check(self, plan: Plan, probes: Probes) -> Checked:
        """Recomputing may issue collectives, so all ranks give it up if one must."""
        if plan.recomputed_blocks:
            self._obstacle = probes.first_of_all(self._obstacle)
        if self._obstacle:
            return Checked(plan._replace(recomputed_blocks=0))
        return Checked(plan)

    def applied(
        self, plan: Plan, step: Step, window: Window, passes: PassRunner
    ) -> AbstractContextManager[object]:
        if not plan.recomputed_blocks:
            return nullcontext()
        return self._installed(plan.recomputed_blocks, window.saver, isinstance(step, ManualStep))

    @contextmanager
    def _installed(self, count: int, saver: StateSaver, is_manual: bool) -> Iterator[None]:
        """If a repeat fails, it notes why and fails the attempt, so that the next can do better."""
        if not self._units:
            self._units = find_units(self._model)
        self._was_on = True
        # A manual step may show the need for it only when the attempt can no longer be made again.
        self._copies_inputs |= is_manual
        units = self._units[:count]
        with ExitStack() as patches:
            # Outputs are compared ever more rarely, because that syncs the device.
            compares_outputs = self._batches.bit_count() <= 1
            if not inside_compiled(self._model.modules()).isdisjoint(unit.module for unit in units):
                # The compiled graph would go on running without the patches.
                patches.enter_context(torch.compiler.set_stance("force_eager"))
            _patch_units(units, Settings(saver, self._copies_inputs, compares_outputs, is_manual, patches))
            try:
                yield
            except CheckpointError as error:
                self._obstacle = str(error).splitlines()[0]
                raise InvalidAttempt from None
            except RuntimeError as error:
                if self._copies_inputs or "modified by an inplace operation" not in str(error):
                    raise
                self._copies_inputs = True
                raise InvalidAttempt from None

    def relax(self, plan: Plan, passes: int) -> Plan | None:
        """Gives up one unit at a time."""
        self._has_relaxed = plan.recomputed_blocks > 1
        if not plan.recomputed_blocks:
            return None
        return plan._replace(recomputed_blocks=plan.recomputed_blocks - 1)

    def release(self) -> None:
        self._batches += 1
        self._has_grown = False

    def metrics(self, plans: Mapping[str, Plan], retries: int) -> dict[str, int]:
        if not self._was_on:
            return {}
        return {"recomputed_blocks": plans["train"].recomputed_blocks}

    def summary(self, plans: Mapping[str, Plan]) -> str:
        count = plans["train"].recomputed_blocks
        # A job that only evaluates may have been handed the plan of an earlier training run.
        if count and self._was_on:
            return f"Blocks recomputed: {count} of {len(self._units)}."
        return ""


def _call(
    settings: Settings,
    name: str,
    modules: list[nn.Module],
    forward: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    """Stands for a unit's forward. With no graph, there is nothing to recompute."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return Call(name, forward, modules, settings).run(args, kwargs)


def _call_layers(settings: Settings, sequential: nn.Module, units: list[Unit], input: object) -> object:
    """Stands for a Sequential's forward. Each unit is a run of its layers, and the others run as ever."""
    layers = [layer for _, layer in children(sequential)]
    done = 0
    for unit in units:
        assert unit.layers is not None
        input = _in_turn(layers[done : unit.layers.start], input)
        own = layers[unit.layers.start : unit.layers.stop]
        modules = [module for layer in own for module in layer.modules()]
        input = _call(settings, unit.name, modules, functools.partial(_in_turn, own), input)
        done = unit.layers.stop
    return _in_turn(layers[done:], input)


def _in_turn(layers: Sequence[nn.Module], value: object) -> object:
    for layer in layers:
        value = layer(value)
    return value


def _patch_units(units: list[Unit], settings: Settings) -> None:
    """Patches their `forward` until the settings' `cleanup` is closed."""
    patches = settings.cleanup
    runs: dict[nn.Module, list[Unit]] = defaultdict(list)
    for unit in units:
        if unit.layers is None:
            call = functools.partial(_call, settings, unit.name, list(unit.module.modules()))
            patches.enter_context(wrapped(unit.module, "forward", torch.compiler.disable(call)))
        else:
            runs[unit.module].append(unit)
    for sequential, own in runs.items():
        call = functools.partial(_call_layers, settings, sequential, own)
        patches.enter_context(overridden(sequential, "forward", torch.compiler.disable(call)))
