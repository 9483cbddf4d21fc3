"""What a loop's manual steps have done so far, as far as the next one depends on it."""

from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer

from keepstep._engines import Engine, Zero, optimized_parameters
from keepstep._step.host import Host
from keepstep._step.state.gathered_copies import GatheredCopies
from keepstep._step.state.model.weights import MovingWeights

# Manual steps that go so long with no optimizer's step are taken to update the weights by hand.
_LONGEST_WINDOW = 128


class ManualHistory:
    def __init__(self, host: Host, engine: Engine) -> None:
        # Whether an optimizer has stepped in any manual step so far.
        self.has_stepped = False
        self._host = host
        self._engine = engine
        # A step has updated these while the engine had them gathered, so their copies are out of date.
        self._updated_while_gathered: set[Tensor] = set()
        # For so many steps in a row, gradients have waited and no optimizer has stepped.
        self._accumulating_for = 0

    def gathered_copies(self) -> GatheredCopies:
        """Returns those with which the coming step begins."""
        if self._updated_while_gathered:
            self._updated_while_gathered &= self._engine.gathered_parameters()
        return GatheredCopies(self._engine, bool(self._updated_while_gathered))

    def note_update(self, optimizer: Optimizer) -> None:
        """Precedes each step of one of the trainer's optimizers."""
        if gathered := self._engine.gathered_parameters():
            updated = gathered & optimized_parameters([optimizer])
            self._updated_while_gathered |= {each for each in updated if each.grad is not None}

    # A step calls the next three, at its first optimizer step or else at its end.

    def has_gradients(self, parameters: Iterable[Tensor]) -> bool:
        """Tells whether gradients are waiting for an optimizer."""
        engine = self._engine
        if not optimized_parameters(self._host.optimizers()):
            return False
        if isinstance(engine, Zero):
            return bool(engine.gradient_stamp(()))
        return engine.has_hidden_gradients() or bool(engine.gradients(parameters))

    def look_at(self, weights: MovingWeights, count: int) -> None:
        """Learns which weights step `count` has moved itself, as long as no optimizer has moved them all."""
        # To look by value syncs the device, so it ends with the first update, as it does for other steps.
        awaits_update = not weights.any_moves and count <= _LONGEST_WINDOW
        weights.look(by_value=awaits_update or count == 1)

    def closes_window(self, is_accumulating: bool) -> bool:
        """Counts the step. One that accumulates leaves the window open, so that signals wait for its end."""
        if is_accumulating:
            self._accumulating_for += 1
        else:
            self._accumulating_for = 0
        return not 0 < self._accumulating_for <= _LONGEST_WINDOW
