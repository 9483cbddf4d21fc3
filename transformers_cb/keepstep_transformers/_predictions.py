"""Keeps what an evaluation gathers on the host.

The Trainer would join all logits on the device, and run out of memory between steps, where no remedy helps.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from transformers import TrainingArguments
from transformers import trainer as trainer_module
from transformers.trainer_pt_utils import EvalLoopContainer, nested_concat, nested_numpify

from keepstep._patching import replaced
from keepstep._session import tensors


class _Chunk(NamedTuple):
    """The results of some consecutive batches, joined into NumPy arrays."""

    batches: int
    arrays: object


class _HostContainer(EvalLoopContainer):  # type: ignore[misc]
    """Collects one kind of result, such as the logits, and moves it off the device batch by batch."""

    def __init__(self, arguments: TrainingArguments, /, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._arguments = arguments
        self._chunks: list[_Chunk] = []

    def add(self, values: object) -> None:
        dimensions = max((tensor.ndim for _, tensor in tensors(values)), default=0)
        if dimensions > 2:
            # Only with this setting does the loop let go of a batch's logits before it runs the next.
            self._arguments.eval_accumulation_steps = 1
        if dimensions < 2 and not self._chunks:
            # A number for each sample, such as the loss, takes little room, and a move would sync the device.
            super().add(values)
        elif self.do_nested_concat:
            self._chunks.append(_Chunk(1, nested_numpify(values)))
            # Joining each batch to all before it would take quadratic time, so only equal chunks are joined.
            while len(self._chunks) > 1 and self._chunks[-2].batches == self._chunks[-1].batches:
                self._join_last_two()
        else:
            super().add(values)
            self.to_cpu_and_numpy()

    def get_arrays(self) -> object:
        before_chunks = super().get_arrays()
        if not self._chunks:
            return before_chunks
        if before_chunks is not None:
            self._chunks.insert(0, _Chunk(0, before_chunks))
        while len(self._chunks) > 1:
            self._join_last_two()
        return self._chunks[0].arrays

    def _join_last_two(self) -> None:
        later = self._chunks.pop()
        earlier = self._chunks.pop()
        arrays = nested_concat(earlier.arrays, later.arrays, self.padding_index)
        self._chunks.append(_Chunk(earlier.batches + later.batches, arrays))


@contextmanager
def predictions_on_host(arguments: TrainingArguments) -> Iterator[None]:
    """Surrounds the Trainer's `evaluation_loop`."""
    users_steps = arguments.eval_accumulation_steps
    try:
        with replaced(trainer_module, "EvalLoopContainer", partial(_HostContainer, arguments)):
            yield
    finally:
        arguments.eval_accumulation_steps = users_steps
