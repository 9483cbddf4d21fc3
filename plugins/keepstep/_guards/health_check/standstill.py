"""Notices a run that goes on, but makes no update because its numbers are not finite."""

from keepstep._step.origins import loss_scalers

# A run stops after so many steps in a row with no update and a loss that is not finite.
_BAD_LOSSES = 10
# It stops after so many updates in a row that the engine has dropped.
_DROPS = 10
# It stops after so many that a loss scaler has skipped. By then the scale has long left its useful range.
_OVERFLOWS = 100
_USELESS_SCALE = 2**-20


class Standstill:
    """Counts the optimizer steps in a row that have changed nothing, by their cause."""

    def __init__(self) -> None:
        self._without_update = 0
        self._with_bad_loss = 0
        self._dropped = 0

    def count_step(self, has_updated: bool, has_bad_loss: bool) -> None:
        if has_updated:
            self._without_update = 0
        else:
            self._without_update += 1
        if has_bad_loss and not has_updated:
            self._with_bad_loss += 1
        else:
            self._with_bad_loss = 0

    def count_drop(self) -> None:
        self._dropped += 1

    def end_drops(self) -> None:
        self._dropped = 0

    def problem(self) -> str:
        """Returns why the run must stop, or an empty string if it may go on."""
        if self._dropped >= _DROPS:
            return (
                f"The gradient has not been finite in {_DROPS} steps in a row. DeepSpeed has dropped each "
                "update, so this run trains nothing."
            )
        if self._with_bad_loss >= _BAD_LOSSES:
            return (
                f"The loss has not been finite in {_BAD_LOSSES} steps in a row, so this run trains nothing."
            )
        # Only the scale tells a scaler that skips steps from an optimizer whose steps cannot be seen. Reading
        # it syncs the device, so that is done rarely.
        is_due = self._without_update > 0 and self._without_update % _OVERFLOWS == 0
        if is_due and any(scaler.get_scale() < _USELESS_SCALE for scaler in loss_scalers()):
            return f"The loss scaler has skipped {_OVERFLOWS} steps in a row, so this run trains nothing."
        return ""
