"""Watches the real passes of a split batch for what no probe can see, or what has changed since the proof."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._patching import wrapped
from keepstep._step.interface import Microbatch, Result, Step
from keepstep._step.passes import PassRunner
from keepstep._step.readings import LOSS, digests, of_result
from keepstep._step.splitting.equations import Term, is_constant
from keepstep._step.splitting.graph import Graph, examined
from keepstep._step.splitting.proof import Findings, Unproven, moves_state
from keepstep._step.splitting.trial import is_in_rows
from keepstep._step.window import Window
from keepstep._tensors import version


class Outdated(Exception):
    """The proof does not cover this batch."""


class Watch:
    """Raises Unproven or Outdated, on this rank alone, unless the parts have added up to the batch."""

    def __init__(
        self, window: Window, findings: Findings, is_proven: bool, acts_after_backward: bool
    ) -> None:
        """`is_proven`: whether the latest proof was made on this very batch."""
        self._window, self._findings, self._is_proven = window, findings, is_proven
        self._acts_after_backward, self._microbatch = acts_after_backward, Microbatch(None)
        self._is_in_later_forward = False  # that of any part but the first

    @contextmanager
    def installed(self, passes: PassRunner) -> Iterator[None]:
        with ExitStack() as patches:
            patches.enter_context(wrapped(passes, "run", self._run))
            if self._window.is_training and not self._findings.forms:
                patches.enter_context(torch.compiler.set_stance("force_eager"))  # to read the graph once
            if self._window.is_training:
                patches.enter_context(wrapped(passes, "backward_target", self._before_backward))
                patches.enter_context(wrapped(passes, "backward_ended", self._after_backward))
                for kind in (torch.optim.Optimizer, nn.Module):
                    patches.enter_context(wrapped(kind, "zero_grad", self._on_zero_grad))
                for hooks in filter(None, (p._backward_hooks for p in self._window.parameters())):
                    patches.callback(_unwrap, hooks, dict(hooks))
                    hooks.update({key: partial(self._on_gradient, hook) for key, hook in hooks.items()})
            yield

    def _run(self, run: Callable[..., Result], window: Window, step: Step, microbatch: Microbatch) -> Result:
        self._microbatch, self._gradients = microbatch, None
        if not (part := microbatch.part):
            return run(window, step, microbatch)
        if part.is_first:
            window.saver.weights.look()
            self._state, self._edits, self._has_loss = window.saver.save(), list[Any](), set[bool]()
            self._graphs, self._values = list[Graph](), list[Term]()
        self._is_in_later_forward = not part.is_first
        result = run(window, step, microbatch)
        if self._gradients:
            self._edits.append(_differ(self._gradients, self._read_gradients()))
        if not window.is_training:
            self._values.append(Term(dict(digests(of_result(result))), part.tally))
        if part.is_last:
            self._conclude()
        return result

    def _before_backward(self, target: Callable[..., Any], loss: Tensor | None, *args: Any) -> Any:
        self._is_in_later_forward = False
        if self._microbatch.part:
            self._has_loss.add(has_loss := loss is not None and loss.requires_grad)
            if len(self._has_loss) > 1:
                raise Unproven("only some parts of the batch give a loss")
            if loss is not None and has_loss:
                self._graphs.append(Graph(loss, self._microbatch.samples, self._microbatch.share))
        return target(loss, *args)

    def _after_backward(self, backward_ended: Callable[[], None]) -> None:
        backward_ended()
        if self._microbatch.part and self._acts_after_backward and not self._gradients:
            self._gradients = self._read_gradients()

    def _read_gradients(self) -> Any:
        """With their norms, because a write through `.data` leaves the version as it was."""
        found = self._window.engine.gradients(self._window.parameters())
        dense = [each.detach() for each in found if not each.is_sparse and each.numel()]
        norms = [
            norm.float().to(self._window.saver.device)
            for norm in (torch._foreach_norm(dense) if dense else ())
        ]
        return list(map(version, found)), torch.stack(norms).nan_to_num() if norms else torch.zeros(0)

    def _on_zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._is_in_later_forward:
            raise Unproven("the step calls zero_grad, which would clear the earlier parts' gradients", True)
        zero_grad(*args, **kwargs)

    def _on_gradient(self, hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
        before, result = version(gradient), hook(gradient)
        if self._microbatch.part:
            self._edits.append((result is not None and result is not gradient) or version(gradient) != before)
        return result

    def _conclude(self) -> None:
        if moved := self._state.moved() or self._window.saver.moved_late:
            raise Unproven(moves_state(moved), True)
        if any(self._edits):
            raise Unproven(
                "a hook changes the gradients, as clipping does, and would do so for each part", True
            )
        traits, objection = (
            examined(self._graphs, self._findings.loops_over_samples) if self._graphs else (set(), "")
        )
        if objection:
            raise Unproven(objection, True)
        if not self._is_proven and not (traits <= self._findings.forms and self._are_values_settled()):
            raise Outdated
        self._findings.forms |= traits
        self._are_values_settled()

    def _are_values_settled(self) -> bool:
        """Whether each value of an evaluation has rules that agree on it. Drops those that do not."""
        rules, is_settled = self._findings.rules or {}, True
        for path in {path for values, _ in self._values for path in values if path != LOSS}:
            seen = [(values[path].value, tally) for values, tally in self._values if path in values]
            own = rules.get(path)
            if own is None:
                is_settled &= is_in_rows(path, rules) or LOSS in rules
            elif path in self._findings.constant and not is_constant(path, own[0], self._values):
                is_settled = False
            elif len(own) > 1 and own[0].kind != "rows":
                results = [rule.combine(*zip(*seen, strict=True)) for rule in own]
                agreeing = [r for r, x in zip(own, results, strict=True) if _are_close(x, results[0])]
                is_settled &= len(agreeing) == len(own)
                own[:] = agreeing if self._is_proven else own
        return is_settled


def _are_close(a: Any, b: Any) -> bool:
    return repr(a) == repr(b) or (
        not isinstance(a, complex) and not isinstance(b, complex) and math.isclose(a, b, rel_tol=1e-5)
    )


def _differ(before: Any, after: Any) -> Any:
    """True, or a tensor that is read only after the last part."""
    return before[0] != after[0] or before[1].shape != after[1].shape or (before[1] != after[1]).any()


def _unwrap(hooks: dict[int, Any], originals: dict[int, Any]) -> None:
    hooks.update({key: hook for key, hook in originals.items() if key in hooks})
