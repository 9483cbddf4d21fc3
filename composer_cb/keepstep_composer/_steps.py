"""What Composer's training step and its evaluation step share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from composer import DataSpec, Trainer
from composer.core import get_precision_context
from composer.core.data_spec import default_split_batch

from keepstep._session import SplitSpec, Step, StepSpec

# A DataSpec's `split_batch`, which cuts a batch into microbatches of a size.
Split = Callable[[Any, float], Sequence[object]]

# These are the methods of a callback that a pass calls.
_IN_A_PASS = (
    "run_event",
    "before_forward",
    "after_forward",
    "before_loss",
    "after_loss",
    "before_backward",
    "after_backward",
    "eval_before_forward",
    "eval_after_forward",
)


def split_spec(data_spec: DataSpec, split: Split, size: int | None, is_automatic: bool) -> SplitSpec:
    """`split` is the DataSpec's own function, which a patch hides for as long as a batch runs."""
    count_samples: Callable[..., Any] = data_spec.get_num_samples_in_batch
    return SplitSpec(
        split,
        splits_rows=split is default_split_batch,
        count_samples=count_samples,
        microbatch_size=size,
        is_size_automatic=is_automatic,
    )


class ComposerStep(Step):
    """A step whose passes hand their batch, outputs and loss on through the State, as Composer's do."""

    def __init__(self, batch: object, spec: StepSpec, trainer: Trainer, data_spec: DataSpec) -> None:
        super().__init__(batch, spec)
        self._trainer = trainer
        self._state = trainer.state
        self._data_spec = data_spec

    def _load(self, batch: object) -> None:
        """Does what Composer does to each microbatch before its first event."""
        state = self._state
        state.batch = self._data_spec.microbatch_transforms(state.device.batch_to_device(batch))

    def _precision(self, allows_fp8: bool = True) -> AbstractContextManager[None]:
        state = self._state
        return get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=allows_fp8)

    def reaches(self) -> Sequence[object]:
        hooks = [getattr(callback, name) for callback in self._state.callbacks for name in _IN_A_PASS]
        return hooks + [algorithm.apply for algorithm in self._state.algorithms]

    def release(self) -> None:
        """Composer keeps these, with their graph, until the next pass overwrites them."""
        for name in ("outputs", "loss"):
            setattr(self._state, name, None)
