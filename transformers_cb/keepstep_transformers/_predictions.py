"""Keeps what an evaluation gathers on the host. The Trainer would join all of its logits on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from transformers import trainer as trainer_module
from transformers.trainer_pt_utils import EvalLoopContainer, nested_concat, nested_numpify

from keepstep._patching import replaced
from keepstep._session import tensors


class _OnHost(EvalLoopContainer):  # type: ignore[misc]
    def __init__(self, arguments: Any, /, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._arguments = arguments
        self._runs: list[tuple[int, Any]] = []  # each with its number of batches

    def add(self, values: Any) -> None:
        # Only with this setting does the loop let go of a batch's logits before it runs the next.
        if any(each.ndim > 2 for _, each in tensors(values)):
            self._arguments.eval_accumulation_steps = 1
        # A number for each sample, such as the loss, takes little room, and moving it would sync the device.
        is_small = all(each.ndim < 2 for _, each in tensors(values))
        if is_small and not self._runs:
            super().add(values)
        elif self.do_nested_concat:
            self._runs.append((1, nested_numpify(values)))
            self._join(only_like_runs=True)
        else:
            super().add(values)
            self.to_cpu_and_numpy()

    def _join(self, only_like_runs: bool) -> None:
        """Joining each batch to all before it would copy those again and again."""
        runs = self._runs
        while len(runs) > 1 and (runs[-2][0] == runs[-1][0] or not only_like_runs):
            (count, earlier), (more, later) = runs[-2:]
            runs[-2:] = [(count + more, nested_concat(earlier, later, self.padding_index))]

    def get_arrays(self) -> Any:
        small = super().get_arrays()
        if not self._runs:
            return small
        if small is not None:
            self._runs.insert(0, (0, small))
        self._join(only_like_runs=False)
        return self._runs[0][1]


@contextmanager
def predictions_on_host(arguments: Any) -> Iterator[None]:
    steps = arguments.eval_accumulation_steps
    try:
        with replaced(trainer_module, "EvalLoopContainer", partial(_OnHost, arguments)):
            yield
    finally:
        arguments.eval_accumulation_steps = steps
