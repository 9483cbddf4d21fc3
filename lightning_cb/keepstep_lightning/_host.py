"""Describes Lightning's Trainer to the core: as a Host, and in the specs of its loops and steps."""

import inspect
import signal
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.optim import Optimizer

from keepstep import UnsupportedError
from keepstep._patching import replaced, require
from keepstep._session import Branch, Host, HostSpec, LoopSpec, SplitSpec, StepSpec, Whereabouts
from keepstep_lightning._advice import ADVICE, Branches
from keepstep_lightning._upstream import callbacks_of, require_loops

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop

# These are the methods of the module that each of the trainer's functions may run on a batch.
_STEP_METHODS = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}


class LightningHost(Host):
    def __init__(self, trainer: "Trainer") -> None:
        spec = HostSpec(
            trainer.world_size,
            trainer.default_root_dir,
            accepts_no_loss=True,
            remembers_state=True,
            advice=ADVICE,
            has_manual_steps=not trainer.lightning_module.automatic_optimization,
        )
        super().__init__(trainer.lightning_module, spec)
        self.loop_branches = Branches(trainer)
        # The job sets it after each save.
        self.last_saved_path = ""
        self._trainer = trainer

    def wrapped(self) -> nn.Module:
        model = self._trainer.strategy.model
        assert model is not None
        return model

    def optimizers(self) -> Sequence[Optimizer]:
        return self._trainer.strategy.optimizers

    def device(self) -> torch.device:
        return self._trainer.strategy.root_device

    def step_count(self) -> int:
        return self._trainer.global_step

    def at_step(self, count: int) -> AbstractContextManager[object]:
        """`global_step` is a property, which reads the count of completed optimizer steps."""
        progress = self._trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        return replaced(progress.optimizer.step.total, "completed", count)

    def whereabouts(self) -> Whereabouts:
        trainer = self._trainer
        batch = f"batch {trainer.fit_loop.epoch_loop.batch_idx} of epoch {trainer.current_epoch}"
        if self.last_saved_path:
            return Whereabouts(batch, self.last_saved_path)
        if trainer.ckpt_path:
            return Whereabouts(batch, str(trainer.ckpt_path))
        return Whereabouts(batch)

    def train_loaders(self) -> Sequence[object]:
        loaders = self._trainer.fit_loop._combined_loader
        if loaders is None:
            return ()
        return loaders.flattened

    def follows_a_metric(self) -> bool:
        return any(config.reduce_on_plateau for config in self._trainer.lr_scheduler_configs)

    def branches(self) -> list[Branch]:
        return self.loop_branches.read()

    def log_metrics(self, metrics: dict[str, float]) -> None:
        # Lightning logs its own metrics at this step, which with several optimizers is not `global_step`.
        step = self._trainer.fit_loop.epoch_loop._batches_that_stepped
        for logger in self._trainer.loggers:
            logger.log_metrics(metrics, step=step)

    def check(self, for_steps: bool) -> None:
        require_loops(self._trainer)
        if for_steps:
            self._check_steps()

    def _check_steps(self) -> None:
        function = self._trainer.state.fn
        assert function is not None
        if function == "fit" and not self.model.automatic_optimization:
            require_manual_optimization(self._trainer)
        for name in _STEP_METHODS[function.value]:
            # A module may set a step to None, to switch its loop off.
            method = getattr(self.model, name)
            if method and "dataloader_iter" in inspect.signature(method).parameters:
                raise UnsupportedError("a step that takes dataloader_iter has no batch of its own.")


def require_manual_optimization(trainer: "Trainer") -> None:
    require(trainer.precision_plugin, "_after_closure")
    require(trainer.lightning_module, "_param_requires_grad_state")
    require(trainer._logger_connector, "_callback_metrics _logged_metrics _progress_bar_metrics")


def loop_spec(trainer: "Trainer", is_trial: bool) -> LoopSpec:
    """Signals are held only to keep ranks together, and never in a tuner's trial."""
    signals: list[int] = []
    if trainer.world_size > 1 and not is_trial:
        signals.append(signal.SIGTERM)
        # Under SLURM, this signal has the job save and requeue itself.
        environment = getattr(trainer.strategy, "cluster_environment", None)
        if requeue := getattr(environment, "requeue_signal", None):
            signals.append(requeue)
    return LoopSpec(
        is_training=trainer.state.fn == "fit",
        is_trial=is_trial,
        acts_after_backward=is_hooked(trainer, "on_after_backward"),
        signals=signals,
        restores_signal_handlers=True,
    )


def step_spec(trainer: "Trainer", loader: object) -> StepSpec:
    """Returns what the steps of all loops have in common."""
    return StepSpec(
        # The batch size finder takes all callbacks away while it searches, and must see the failures.
        allows_remedies=bool(callbacks_of(trainer)),
        splitting=SplitSpec(loader_batch_size=getattr(loader, "batch_size", None)),
    )


def evaluation_loops(trainer: "Trainer") -> list["_EvaluationLoop"]:
    """Validation has one loop inside `fit`, and another for `validate`."""
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


def reached_through_lightning(trainer: "Trainer", hooks: Sequence[str]) -> list[object]:
    """A step gets these through Lightning's own code, and so names no place that holds them."""
    methods = [getattr(callback, name) for callback in callbacks_of(trainer) for name in hooks]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return [*methods, *schedulers, getattr(trainer, "datamodule", None)]


def is_hooked(trainer: "Trainer", hook: str) -> bool:
    """Tells whether any code of the user's runs in that hook, in the module or in a callback."""
    owners = (trainer.lightning_module, *callbacks_of(trainer))
    return any(is_users(getattr(owner, hook)) for owner in owners)


def is_users(method: object) -> bool:
    """Tells whether a method is defined neither by Lightning nor by this adapter."""
    package = getattr(method, "__module__", "").partition(".")[0]
    return package not in ("lightning", "pytorch_lightning", "keepstep_lightning")
