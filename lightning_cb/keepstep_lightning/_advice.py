"""What HangReport can tell of Lightning's loops, and of its collective methods."""

from contextlib import ExitStack
from typing import Any

from keepstep._patching import wrapped
from keepstep._session import Branch

_METRICS = "is collective at the end of an epoch, where it syncs the logged values: read it on every rank."
CALLED = {
    "save_checkpoint": "save_checkpoint is collective: call it on every rank, not under `is_global_zero`.",
    "log_dir": "trainer.log_dir is collective: read it on every rank, or use default_root_dir.",
    "log": "sync_dist=True is collective: log the key on every rank, or pass rank_zero_only=True.",
    **{
        name: f"trainer.{name} {_METRICS}"
        for name in ("callback_metrics", "logged_metrics", "progress_bar_metrics")
    },
}
IN_LOOP = {
    "release": CALLED["log"],  # of what a step has logged
    "_get_cache": "A key that is logged with sync_dist=True, or a Metric, must be logged on every rank.",
}
_STOP = (
    "trainer.should_stop is set only on {ranks}. Set it on all, with "
    "trainer.strategy.reduce_boolean_decision(stop, all=False)."
)
_SKIP = (
    "on_train_batch_start has returned -1 on some ranks only. As for should_stop, decide on all, with "
    "trainer.strategy.reduce_boolean_decision(skip, all=False)."
)


class Branches:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._skipped_at = trainer, 0

    def watch(self, patches: ExitStack) -> None:
        progress = self._trainer.fit_loop.epoch_loop.batch_progress

        def skip_rest(increment: Any, *args: Any, **kwargs: Any) -> None:
            self._skipped_at = progress.total.ready
            increment(*args, **kwargs)

        patches.enter_context(wrapped(progress, "increment_by", skip_rest))  # it has no other use in training

    def read(self) -> list[Branch]:
        trainer = self._trainer
        is_readable = not getattr(trainer.should_stop, "is_cuda", False)  # the device may be stuck
        stops = bool(is_readable and trainer.should_stop and trainer.fit_loop._can_stop_early)
        savers = [each for each in trainer.checkpoint_callbacks if getattr(each, "monitor", None)]
        return [Branch(_STOP, stops), Branch(_SKIP, self._skipped_at), *map(_ranking, savers)]


def _ranking(saver: Any) -> Branch:
    advice = (
        f"The ranks differ in which checkpoints are best by monitor={saver.monitor!r}. Log it with "
        "sync_dist=True on every rank."
    )
    return Branch(advice, (tuple(saver.best_k_models), saver.kth_best_model_path), "_save_topk_checkpoint")
