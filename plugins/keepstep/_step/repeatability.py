"""Refuses to redo a step that keeps state where no retry puts it back. These checks never grant anything."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from keepstep._containers.batches import mapped
from keepstep._errors import OutOfMemoryError
from keepstep._step.probes import ProbeResult, Probes
from keepstep._step.state.values.host_copies import HostCopy

# It cuts a small batch from each end of a batch, or gives None if it cannot.
Ends = Callable[[object], tuple[object, object] | None]

_ADVICE = "Keep that state in a buffer or an attribute of the model."
_HIDDEN_STATE = (
    "Out of memory, and the step cannot be redone: it gives another loss each time, from state that keepstep "
    "cannot put back, such as a global counter, a random generator of its own or what it has kept of the "
    f"last batch. {_ADVICE}"
)


def are_alike(a: float | None, b: float | None, rounding: float) -> bool:
    if a is None or b is None or not (math.isfinite(a) and math.isfinite(b)):
        return repr(a) == repr(b)
    # A loss whose terms cancel out is nothing but their rounding.
    return math.isclose(a, b, rel_tol=rounding, abs_tol=rounding / 100)


def refuse_hidden_state(probes: Probes, ends: Ends) -> bool:
    """Runs some rows after the failed attempt, after themselves and after others. Collective.

    It raises if their losses differ, and returns False if memory was too short to tell.
    """
    # The step may need its whole batch, or may differentiate in forward.
    for cut in (ends, _uncut):
        for with_grad in (False, True):
            probes.with_grad = with_grad
            results: list[ProbeResult] = []
            failure = probes.run(partial(_read, probes, cut, results))
            if failure is None or failure.fatal is None:
                _judge(probes, results)  # Even those before a failure may disagree.
                return failure is None
    probes.with_grad = False
    return True


def _uncut(batch: object) -> None:
    return None


def _halved(tensor: Tensor) -> Tensor:
    """A probability stays one, and an index stays in its range."""
    if tensor.is_floating_point():
        return tensor.detach() / 2
    return tensor


def _read(probes: Probes, cut: Ends, results: list[ProbeResult]) -> None:
    """Probes one batch three times, with another before the last."""
    ends = cut(probes.batch)
    batch = probes.batch
    if ends:
        batch = ends[0]
    results.append(probes.read(batch, has_noise=True))
    results.append(probes.read(batch, has_noise=True))
    if ends:
        probes.read(ends[1], has_noise=True)
    else:
        probes.read(mapped(batch, _halved), has_noise=True)
    results.append(probes.read(batch, has_noise=True))


def _judge(probes: Probes, results: list[ProbeResult]) -> None:
    problem = ""
    rounding = 1e-6
    # The same kernels run on the same shapes, but a GPU's may add in any order.
    if probes.saver.device.type != "cpu":
        rounding = max(1e-5, probes.coarsest)
    for later in results[1:]:
        if not problem:
            problem = probes.saver.schedules.disagreement(results[0].schedule, later.schedule)
        if not are_alike(results[0].loss, later.loss, rounding):
            problem = _HIDDEN_STATE
    if problem := probes.first_of_all(problem):
        raise OutOfMemoryError(problem)


def refuse_another_loss(first: HostCopy, now: Tensor, rounding: float) -> None:
    """Raises if a batch that runs whole for a second time gives another loss. It syncs the device."""
    before = float(first.values.sum())
    after = float(now.detach().sum())
    if not are_alike(before, after, rounding):
        raise OutOfMemoryError(
            f"Cannot redo the step: a batch's loss was {before:.6g}, and is {after:.6g} when it runs again. "
            "It depends on state that keepstep cannot put back, such as a global setting or what the step "
            f"has kept of the last batch. {_ADVICE}"
        )
