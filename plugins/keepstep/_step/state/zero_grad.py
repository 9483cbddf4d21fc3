"""What the user's hooks around the trainer's `zero_grad` change.

Those hooks run once for a batch, in the middle of its first pass. A retry goes back to before that pass and
does not run them again, so it must make their changes itself.
"""

from collections.abc import Callable
from typing import NamedTuple

from keepstep._step.state.optimizer.schedules import Values, changes
from keepstep._step.state.saver import PythonState, StateSaver, TensorState


class _Moment(NamedTuple):
    tensors: TensorState
    python: PythonState
    schedule: Values


class ZeroGradChanges(NamedTuple):
    """The state before and after the hooks. `OutsideState` keeps what they change outside the model."""

    before: _Moment
    after: _Moment

    def redo(self, saver: StateSaver, is_first_pass: bool) -> None:
        """Each microbatch starts from the same learning rate, so only that is changed again for each."""
        if is_first_pass:
            self.after.tensors.restore(unless_equal_to=self.before.tensors)
            self.after.python.redo(self.before.python)
        saver.schedules.write(changes(self.before.schedule, self.after.schedule))


def record_zero_grad(saver: StateSaver, zero_grad: Callable[[], None], is_split: bool) -> ZeroGradChanges:
    """Calls `zero_grad`, and returns what it has changed."""
    before = _Moment(saver.save(), saver.save_python(of_all=False), saver.schedules.read())
    with saver.outside.around_zero_grad(is_split):
        zero_grad()
    python = saver.save_python(of_all=False, since=before.python)
    return ZeroGradChanges(before, _Moment(saver.save(), python, saver.schedules.read()))
