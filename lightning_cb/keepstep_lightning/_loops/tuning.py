"""Lightning's batch size finder, which needs to see out-of-memory errors."""

from typing import Any

from keepstep._step.sizing import Size


def is_finding_batch_size(trainer: Any) -> bool:
    """For its trials the finder takes all callbacks away, keepstep's too."""
    return not trainer.callbacks


def size_for(trainer: Any, usual: Size) -> Size:
    return Size(can_shrink=False) if is_finding_batch_size(trainer) else usual
