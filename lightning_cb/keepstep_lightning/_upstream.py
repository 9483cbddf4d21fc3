"""Finds Lightning's modules, and checks the private names in them that the adapter uses.

A name that a new release has dropped must turn a guard away at start-up. Otherwise it would be missed in the
middle of a failure, on one rank, while the others wait.
"""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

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
