"""`skip_non_finite`: which batches this rank leaves out.

A reduced gradient does not tell whose part was not finite. So the ranks redo the window and watch their own
backward passes, and then redo it without the batches at fault.
"""

from contextlib import ExitStack

from keepstep._engines import StandIn
from keepstep._errors import NonFiniteError, UnsupportedError
from keepstep._step import PassRunner, Window
from keepstep._step.origins import Origins, loss_scalers
from keepstep._tensors import are_finite, dense_values

# The run stops after more passes than this in a row that no rank can use.
_MOST_IN_A_ROW = 10
# So many batches are watched after a fault, which saves a redo if it comes again.
_WARY_BATCHES = 3


class Skipping:
    def __init__(self, passes: PassRunner, stand_in: StandIn) -> None:
        self._passes = passes
        self._engine = stand_in.engine
        self._names = stand_in.names
        self._watching = stand_in.cleanup.enter_context(ExitStack())
        self._has_scaler = self._engine.skips_overflows()
        self._in_a_row = 0
        self._watches_for = 0
        self._has_trained = False

    def losses_counted(self, any_is_usable: bool, any_is_skipped: bool) -> None:
        """Raises on all ranks if the run has come to leave out every batch."""
        if any_is_usable:
            self._has_trained = True
            self._in_a_row = 0
        elif any_is_skipped:
            self._in_a_row += 1
        if self._in_a_row > _MOST_IN_A_ROW:
            raise self._all_skipped()

    def loop_ended(self) -> None:
        if self._in_a_row and not self._has_trained:
            raise self._all_skipped()

    def _all_skipped(self) -> NonFiniteError:
        return NonFiniteError(
            f"skip_non_finite has left no rank a loss in {self._in_a_row} passes in a row, so this run "
            "trains nothing. The losses or their gradients are not finite."
        )

    def has_bad_gradient(self, window: Window) -> bool:
        """Looks at this rank's gradients after backward. An overflow is the loss scaler's to deal with."""
        if self._passes.origins is not None and self._passes.origins.has_reached_weights:
            return True
        if self._has_scaler:
            return False
        gradients = [dense_values(each) for each in self._engine.gradients(window.parameters())]
        if not gradients or are_finite(gradients).all():
            return False
        # No trainer tells of its scaler, and the search for one is slow, so it is made only now.
        self._has_scaler = bool(loss_scalers())
        return not self._has_scaler

    def find_culprits(self) -> bool:
        """Tells whether this rank's latest pass is at fault. If it was not watched, the redo will be."""
        self._watches_for = _WARY_BATCHES
        if (origins := self._passes.origins) is not None:
            return origins.has_reached_weights
        try:
            self._engine.check_reset(training=True)
        except UnsupportedError as error:
            raise NonFiniteError(
                f"A gradient is not finite, and the step cannot be redone: {error}"
            ) from error
        self._passes.origins = self._watching.enter_context(Origins(self._names))
        self._watching.callback(self._stop_watching)
        return False

    def _stop_watching(self) -> None:
        self._passes.origins = None

    def batch_passed(self) -> None:
        self._watches_for -= 1
        if self._watches_for <= 0:
            self._watching.close()
