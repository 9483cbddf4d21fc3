"""Finds Lightning's modules, checks the private names in them, and has all in which its releases differ.

A name that a new release has dropped must turn a guard away at start-up. Otherwise it would be missed in the
middle of a failure, on one rank, while the others wait. A difference is found by what a release has, and
never by its number.
"""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from keepstep._patching import require, require_used

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer


def module_of(owner: object) -> ModuleType:
    """Returns the module that defines the object's class, in whichever distribution the trainer is from."""
    return sys.modules[type(owner).__module__]


def callbacks_of(trainer: "Trainer") -> list["Callback"]:
    """Lightning sets the attribute from outside the Trainer's class, where a type checker does not see it."""
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return callbacks


def require_loops(trainer: "Trainer") -> None:
    """Checks what the adapter needs to wrap the trainer's loops, whatever its strategy."""
    require(trainer, "_run _run_stage _active_loop _evaluation_loop _results _logger_connector")
    require(trainer._logger_connector, "should_update_logs on_batch_start on_batch_end")
    _require_training(trainer)
    _require_data(trainer)
    _require_evaluation(trainer)
    _require_logging(trainer)


def _require_training(trainer: "Trainer") -> None:
    fit_loop = trainer.fit_loop
    optimization = fit_loop.epoch_loop.automatic_optimization
    require(fit_loop, "_should_accumulate _can_stop_early")
    require(fit_loop.epoch_loop, "_batches_that_stepped _should_accumulate")
    require(optimization, "_make_closure _training_step")
    require_used(optimization, "_zero_grad_fn _backward_fn")


def _require_data(trainer: "Trainer") -> None:
    fit_loop = trainer.fit_loop
    require(fit_loop, "_combined_loader _data_fetcher")
    require(fit_loop, "_load_combined_loader_states _combined_loader_states_to_load")
    require(fit_loop.epoch_loop, "_num_ready_batches_reached _should_check_val_fx")
    require(module_of(fit_loop), "sized_len _select_data_fetcher")
    require(fit_loop, "_restarting")
    if not finishes_saved_batch(trainer):
        require(fit_loop, "reset_restart_stage")
    require_used(fit_loop, "_mode")
    require_used(fit_loop.epoch_loop, "_batch_idx")


def _require_evaluation(trainer: "Trainer") -> None:
    """The loops of validation are of the same class as that of the test."""
    require(trainer.test_loop, "_evaluation_step _data_fetcher _combined_loader _is_sequential")
    require(module_of(trainer.test_loop), "_parse_num_batches SIGTERMException")
    require(trainer.predict_loop, "_combined_loader")


def _require_logging(trainer: "Trainer") -> None:
    require(trainer.fit_loop, "_results")
    require_used(module_of(trainer.fit_loop).call, "_current_fx_name")
    results = trainer.test_loop._results
    module = module_of(results)
    require(results, "_get_cache")
    require(module, "_Sync Metric")
    require(module._Sync, "_generate_sync_fn")
    # This is the Metric of torchmetrics, from which Lightning's record of a logged value also inherits.
    require_used(module.Metric, "_computed _forward_cache _to_sync")


def require_deepspeed(strategy: object) -> None:
    require(strategy, "_init_config_if_needed")


def loading_options(load: Callable[..., object], weights_only: bool | None) -> dict[str, bool | None]:
    """Returns the arguments for a `load_checkpoint` besides the path. Before Lightning 2.6 it takes none."""
    parameters = inspect.signature(load).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if "weights_only" in parameters or (takes_any and weights_only is not None):
        return {"weights_only": weights_only}
    return {}


def weights_only_of(load: Callable[..., object], asked: bool | None) -> bool | None:
    """Returns how that `load_checkpoint` reads a single file. Before Lightning 2.6 it unpickles anything."""
    if "weights_only" in inspect.signature(load).parameters:
        return asked
    return False


def opens_loaders_again(trainer: "Trainer") -> bool:
    """Whether the epoch loop's `on_run_start` will call `iter`. Early releases do so after a resume too."""
    fit_loop = trainer.fit_loop
    is_resuming = getattr(fit_loop, "is_resuming", False) or fit_loop.epoch_loop.restarting
    return trainer.current_epoch > 0 and not is_resuming


# Resuming. From 2.5 on, the loops have *restart stages*, which tell in which hook a checkpoint was saved.
# Lightning 2.4 goes back to the start of whatever was unfinished, so it would train on a batch's number
# twice, validate twice, and step the epoch's schedulers twice.


def finishes_saved_batch(trainer: "Trainer") -> bool:
    """Whether a resumed run has the hooks and the validation that were due. Restart stages leave them out."""
    return not hasattr(type(trainer.fit_loop), "restarted_mid_epoch")


def reset_fit_loop(trainer: "Trainer", reset: Callable[[], None], is_past: Callable[[], bool]) -> None:
    """Runs `reset` so that the counters are at the saved place, or in the next epoch if that `is_past`."""
    fit_loop = trainer.fit_loop
    if not finishes_saved_batch(trainer):
        reset()
        if is_past() and fit_loop.restarted_mid_epoch:
            # Otherwise the new epoch would begin without its hooks.
            fit_loop.reset_restart_stage()
        return
    progresses: list[Any] = [fit_loop.epoch_progress, fit_loop.epoch_loop.batch_progress]
    for progress in progresses:
        if progress.current.completed < progress.current.processed:
            progress.increment_completed()
    if not is_past():
        # A checkpoint from just after an earlier reset seems to Lightning to be from between epochs.
        fit_loop._restarting = True
        fit_loop.epoch_loop.restarting = True
    reset()


def end_restart(trainer: "Trainer", fetcher: Any, was_in_batch: bool) -> None:
    """Follows the epoch loop's `on_run_start`. Lightning 2.4 then goes on as if it had never stopped."""
    if not finishes_saved_batch(trainer):
        return
    loop = trainer.fit_loop.epoch_loop
    # The fit loop's own setter would keep it restarting, in a run that has `max_steps`.
    trainer.fit_loop._restarting = False
    loop.restarting = False
    if loop.batch_progress.current.ready == 0:
        return
    validated = loop.val_loop.batch_progress.current
    if was_in_batch or validated.completed < validated.ready:
        loop.on_advance_end(fetcher)
    elif loop._should_check_val_fx(fetcher) and not loop._should_accumulate():
        # It was saved at the end of a validation, after which the loggers' step is counted.
        loop._batches_that_stepped += 1


def require_names() -> None:
    """Checks each installed distribution, for `python -m keepstep check`."""
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if importlib.util.find_spec(package.partition(".")[0]):
            _probe_package(importlib.import_module(package))


def _probe_package(lightning: ModuleType) -> None:
    trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    require_loops(trainer)
    require_deepspeed(lightning.strategies.DeepSpeedStrategy)
    # A job goes on without the names below. It would lose the stamps on its shards, the clean end of a
    # tuner's search, and some advice in a hang report.
    require(lightning.strategies.fsdp, "_distributed_checkpoint_save")
    require(lightning.utilities.exceptions, "_TunerExitException")
    require(lightning.callbacks.ModelCheckpoint, "_save_topk_checkpoint")
    require(trainer.test_loop._results, "update_metrics")
