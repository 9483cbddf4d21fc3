"""Refuses to redo a step that keeps state where no retry puts it back. These checks never grant anything."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from keepstep._containers.batches import mapped
from keepstep._errors import OutOfMemoryError
from keepstep._step.probes import ProbeResult, Probes
from keepstep._step.state.values.host_copies import HostCopy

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


def refuse_hidden_state(probes: Probes, ends: Callable[[Any], tuple[Any, Any] | None]) -> bool:
    """Runs some rows after the failed attempt, after themselves and after others. Collective.

    `ends` cuts two small parts from a batch, if it can. False if memory was too short to tell.
    """
    # The step may need its whole batch, or may differentiate in forward.
    for cut in (ends, _uncut):
        for probes.with_grad in (False, True):
            results: list[ProbeResult] = []
            failure = probes.run(partial(_read, probes, cut, results))
            if failure is None or failure.fatal is None:
                _judge(probes, results)  # Even those before a failure may disagree.
                return failure is None
    probes.with_grad = False
    return True


def _uncut(batch: Any) -> None:
    return None


def _with_halved_floats(batch: Any) -> Any:
    """Another batch of the same shapes. A probability stays one, and an index stays in its range."""
    return mapped(batch, lambda each: each.detach() / 2 if each.is_floating_point() else each)


def _read(probes: Probes, cut: Callable[[Any], tuple[Any, Any] | None], results: list[ProbeResult]) -> None:
    parts = cut(probes.batch)
    batch = parts[0] if parts else probes.batch
    results.append(probes.read(batch, has_noise=True))
    results.append(probes.read(batch, has_noise=True))
    probes.read(parts[1] if parts else _with_halved_floats(batch), has_noise=True)
    results.append(probes.read(batch, has_noise=True))


def _judge(probes: Probes, results: list[ProbeResult]) -> None:
    problem = ""
    # The same kernels run on the same shapes, but a GPU's may add in any order.
    rounding = 1e-6 if probes.saver.device.type == "cpu" else max(1e-5, probes.coarsest)
    for later in results[1:]:
        problem = problem or probes.saver.schedules.disagreement(results[0].schedule, later.schedule)
        if not are_alike(results[0].loss, later.loss, rounding):
            problem = _HIDDEN_STATE
    if problem := probes.first_of_all(problem):
        raise OutOfMemoryError(problem)


def refuse_another_loss(first: HostCopy, now: Tensor, rounding: float) -> None:
    """Of a batch that runs again whole. It syncs the device."""
    before = float(first.values.sum())
    after = float(now.detach().sum())
    if not are_alike(before, after, rounding):
        raise OutOfMemoryError(
            f"Cannot redo the step: a batch's loss was {before:.6g}, and is {after:.6g} when it runs again. "
            "It depends on state that keepstep cannot put back, such as a global setting or what the step "
            f"has kept of the last batch. {_ADVICE}"
        )
