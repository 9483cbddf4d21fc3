"""The remedy of recomputing: some units keep only their inputs, and run forward again in backward."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError

from keepstep._distributed import Redo
from keepstep._patching import overridden, wrapped
from keepstep._remedies.base import Refusal, Remedy, Shortage
from keepstep._remedies.recomputing.calls import Call, Settings
from keepstep._remedies.recomputing.units import Unit, find_units
from keepstep._report import say
from keepstep._step.interface import Step
from keepstep._step.passes import PassRunner
from keepstep._step.probes import Probes
from keepstep._step.state.saver import StateSaver
from keepstep._step.window import Window
from keepstep._tree import children, inside_compiled


class Recomputing(Remedy):
    def __init__(self, model: nn.Module) -> None:
        self.count = 0  # of the first units, which are recomputed
        self._model, self._units = model, list[Unit]()
        self._obstacle, self._copies_inputs, self._was_on = "", False, False
        self._batches, self._has_eased = 0, False  # since `count` last grew
        self._has_grown = False  # for the batch that is running

    def begin(self, step: Step) -> bool:
        return step.is_training

    def propose(self, shortage: Shortage) -> int:
        self._units = find_units(self._model)
        if self._obstacle:
            raise Refusal(f"Recomputing was refused: {self._obstacle}")
        if not self._units:
            raise Refusal("The model has no blocks to recompute.")
        if self.count >= len(self._units):
            raise Refusal(f"Recomputing all {len(self._units)} blocks in backward was not enough.")
        blocks = shortage.progress.checkpointed
        if blocks and all(blocks.values()):
            raise Refusal("Recomputing cannot help: the blocks are checkpointed already.")
        if self._has_grown:
            return len(self._units)
        if self._has_eased:  # One more was enough just now.
            return self.count + 1
        return min(self.count + self._lacking(shortage), len(self._units))

    def _lacking(self, shortage: Shortage) -> int:
        """How many more units it should take, with a margin: the next try takes all."""
        kept = len(self._units) - self.count
        progress = shortage.progress
        if progress.share < 1:
            # The last one that was entered did not fit, and the loss and backward need room too.
            fitted = max(0, len(progress.begun) - 1 - self.count)
            return kept - 2 * fitted // 3
        if shortage.room:
            # A loss makes several tensors like the one that failed, and backward then repeats one unit.
            return 1 + math.ceil(3 * shortage.requested * kept / shortage.used)
        return math.ceil(kept / 2)

    def apply(self, shortage: Shortage, proposals: Sequence[int]) -> None:
        self.count, self._batches, self._units = max(proposals), 0, find_units(self._model)
        self._has_eased = False
        self._has_grown = True
        blocks = f"{self.count} of {len(self._units)} blocks"
        say(f"{shortage.headline} Redoing the batch with {blocks} recomputed.")

    def probe(self, probes: Probes) -> bool:
        """Recomputing may issue collectives, so all ranks give it up if one must."""
        if self.count and (obstacle := probes.first_of_all(self._obstacle)):
            self._obstacle, self.count = obstacle, 0
        return True

    def around_passes(self, step: Step, window: Window, passes: PassRunner) -> AbstractContextManager[object]:
        return self._installed(window.saver) if self.count else nullcontext()

    @contextmanager
    def _installed(self, saver: StateSaver) -> Iterator[None]:
        self._units, self._was_on = self._units or find_units(self._model), True
        units, runs = self._units[: self.count], dict[nn.Module, list[Unit]]()
        with ExitStack() as patches:
            # Outputs are compared ever more rarely, because that syncs the device.
            self._settings = Settings(saver, self._copies_inputs, self._batches.bit_count() <= 1, patches)
            if not inside_compiled(self._model.modules()).isdisjoint(unit.module for unit in units):
                patches.enter_context(torch.compiler.set_stance("force_eager"))  # its graph would not change
            for unit in units:
                if unit.layers is None:
                    call = functools.partial(self._call, unit.name, list(unit.module.modules()))
                    patches.enter_context(wrapped(unit.module, "forward", torch.compiler.disable(call)))
                else:
                    runs.setdefault(unit.module, []).append(unit)
            for sequential, own in runs.items():
                call = functools.partial(self._call_layers, sequential, own)
                patches.enter_context(overridden(sequential, "forward", torch.compiler.disable(call)))
            try:
                yield
            except CheckpointError as error:
                self._obstacle = str(error).splitlines()[0]
                raise Redo from None
            except RuntimeError as error:
                if self._copies_inputs or "modified by an inplace operation" not in str(error):
                    raise
                self._copies_inputs = True
                raise Redo from None

    def _call(
        self, name: str, modules: list[nn.Module], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return Call(name, forward, modules, self._settings).run(args, kwargs)

    def _call_layers(self, sequential: nn.Module, units: list[Unit], input: Any) -> Any:
        layers, done = [layer for _, layer in children(sequential)], 0
        for name, _, run, _ in units:
            assert run is not None
            own, input = layers[run.start : run.stop], _in_turn(layers[done : run.start], input)
            modules = [module for layer in own for module in layer.modules()]
            input, done = self._call(name, modules, functools.partial(_in_turn, own), input), run.stop
        return _in_turn(layers[done:], input)

    def ease(self, step: Step, passes: int) -> bool:
        was_on, self.count = self.count > 0, max(0, self.count - 1)
        self._has_eased = self.count > 0
        return was_on

    def end(self, step: Step) -> None:
        self._batches += 1
        self._has_grown = False

    def metrics(self, retries: int) -> dict[str, int]:
        return {"recomputed_blocks": self.count} if self._was_on else {}

    def summary(self) -> str:
        return f"Blocks recomputed: {self.count} of {len(self._units)}." * bool(self.count)


def _in_turn(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value
