"""What a hang report advises under Lightning.

Advice is picked by a function of Lightning's that only some ranks are in, or by a value on which the fit loop
branches and the ranks differ.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, TypeGuard

from keepstep._patching import wrapped
from keepstep._session import Advice, Branch

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

_SYNC_DIST = "sync_dist=True is collective: log the key on every rank, or pass rank_zero_only=True."
_METRICS = "is collective at the end of an epoch, where it syncs the logged values: read it on every rank."
_STOP = (
    "trainer.should_stop is set only on {ranks}. Set it on all, with "
    "trainer.strategy.reduce_boolean_decision(stop, all=False)."
)
_SKIP = (
    "on_train_batch_start has returned -1 on some ranks only. As for should_stop, decide on all, with "
    "trainer.strategy.reduce_boolean_decision(skip, all=False)."
)

ADVICE = Advice(
    for_user_calls={
        "save_checkpoint": (
            "save_checkpoint is collective: call it on every rank, not under `is_global_zero`."
        ),
        "log_dir": "trainer.log_dir is collective: read it on every rank, or use default_root_dir.",
        "log": _SYNC_DIST,
        "callback_metrics": f"trainer.callback_metrics {_METRICS}",
        "logged_metrics": f"trainer.logged_metrics {_METRICS}",
        "progress_bar_metrics": f"trainer.progress_bar_metrics {_METRICS}",
    },
    for_trainer_calls={
        # Lightning syncs a step's value here. One that was held back gets here from the loop, after the
        # user's call of `log` has returned.
        "update_metrics": _SYNC_DIST,
        # Lightning syncs an epoch's value here.
        "_get_cache": "A key that is logged with sync_dist=True, or a Metric, must be logged on every rank.",
    },
)


class Branches:
    """The values by which one rank can leave the fit loop, or save, without the others."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        # This is the count of batches when the rest of an epoch was last skipped.
        self._skipped_at = 0

    def watch(self, patches: ExitStack) -> None:
        """Notes when `on_train_batch_start` returns -1, of which Lightning keeps no record.

        Only then does `advance` end the epoch after it has counted a batch as ready.
        """
        loop = self._trainer.fit_loop.epoch_loop

        def note_skip(advance: Callable[[object], None], fetcher: object) -> None:
            ready_before = loop.batch_progress.total.ready
            try:
                advance(fetcher)
            except StopIteration:
                if loop.batch_progress.total.ready > ready_before:
                    self._skipped_at = loop.batch_progress.total.ready
                raise

        patches.enter_context(wrapped(loop, "advance", note_skip))

    def read(self) -> list[Branch]:
        branches = [Branch(_STOP, self._is_stopping()), Branch(_SKIP, self._skipped_at)]
        for callback in self._trainer.checkpoint_callbacks:
            if _has_monitor(callback):
                branches.append(_best_checkpoints(callback))
        return branches

    def _is_stopping(self) -> bool:
        should_stop = self._trainer.should_stop
        # A user may have set it to a tensor, which cannot be read from a device that is stuck.
        if getattr(should_stop, "is_cuda", False):
            return False
        return bool(should_stop and self._trainer.fit_loop._can_stop_early)


def _has_monitor(callback: object) -> TypeGuard["ModelCheckpoint"]:
    return bool(getattr(callback, "monitor", None))


def _best_checkpoints(callback: "ModelCheckpoint") -> Branch:
    """Ranks that rank their checkpoints differently go on to name, save or remove different files."""
    advice = (
        f"The ranks differ in which checkpoints are best by monitor={callback.monitor!r}. Log it with "
        "sync_dist=True on every rank."
    )
    ranking = (tuple(callback.best_k_models), callback.kth_best_model_path)
    return Branch(advice, ranking, inside="_save_topk_checkpoint")
