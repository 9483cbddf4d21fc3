"""What Composer's training step and its evaluation step share."""

from typing import Any

from composer.core.data_spec import default_split_batch

from keepstep._session import SplitSpec, Step, StepSpec

# The methods of a callback that a pass calls.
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


def split_spec(data_spec: Any, split: Any, size: int | None, is_automatic: bool) -> SplitSpec:
    return SplitSpec(
        split,
        splits_rows=split is default_split_batch,
        count_samples=data_spec.get_num_samples_in_batch,
        microbatch_size=size,
        is_size_automatic=is_automatic,
    )


class ComposerStep(Step):
    def __init__(self, batch: Any, spec: StepSpec, trainer: Any, data_spec: Any) -> None:
        super().__init__(batch, spec)
        self.trainer = trainer
        self.state = trainer.state
        self._data_spec = data_spec

    def load(self, batch: Any) -> None:
        self.state.batch = self._data_spec.microbatch_transforms(self.state.device.batch_to_device(batch))

    def reaches(self) -> list[object]:
        found = [getattr(callback, name) for callback in self.state.callbacks for name in _IN_A_PASS]
        return found + [algorithm.apply for algorithm in self.state.algorithms]

    def release(self) -> None:
        self.state.outputs = None
        self.state.loss = None
