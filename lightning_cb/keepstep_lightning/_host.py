"""Lightning's Trainer as a Host, and the probes of its private names."""

import importlib.util
import signal
import sys
from inspect import signature
from typing import Any

from keepstep import UnsupportedError
from keepstep._patching import replaced, require, require_used
from keepstep._session import Advice, Branch, Host, HostSpec, LoopSpec, Whereabouts
from keepstep_lightning import _advice

_STEPS = {"fit": ["training", "validation"], "validate": ["validation"], "test": ["test"]}


class LightningHost(Host):
    def __init__(self, trainer: Any) -> None:
        spec = HostSpec(
            trainer.world_size,
            trainer.default_root_dir,
            accepts_no_loss=True,
            remembers_state=True,
            advice=Advice(for_user_calls=_advice.CALLED, for_trainer_calls=_advice.IN_LOOP),
        )
        super().__init__(trainer.lightning_module, spec)
        self.trainer = trainer
        self.decisions = _advice.Branches(trainer)
        self.checkpoint = ""  # the path that was last saved to

    def wrapped(self) -> Any:
        return self.trainer.strategy.model

    def optimizers(self) -> Any:
        return self.trainer.strategy.optimizers

    def device(self) -> Any:
        return self.trainer.strategy.root_device

    def step_count(self) -> Any:
        return self.trainer.global_step

    def at_step(self, count: int) -> Any:
        steps = self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total
        return replaced(steps, "completed", count)

    def whereabouts(self) -> Whereabouts:
        batch = f"batch {self.trainer.fit_loop.epoch_loop.batch_idx} of epoch {self.trainer.current_epoch}"
        return Whereabouts(batch, self.checkpoint or str(self.trainer.ckpt_path or ""))

    def train_loaders(self) -> Any:
        return getattr(self.trainer.fit_loop._combined_loader, "flattened", ())

    def follows_a_metric(self) -> bool:
        return any(each.reduce_on_plateau for each in self.trainer.lr_scheduler_configs)

    def log_metrics(self, metrics: dict[str, float]) -> None:
        for logger in self.trainer.loggers:
            logger.log_metrics(metrics, step=self.trainer.fit_loop.epoch_loop._batches_that_stepped)

    def branches(self) -> list[Branch]:
        return self.decisions.read()

    def check(self, for_steps: bool) -> None:
        self._check_loops()
        if for_steps:
            self._check_steps()

    def _check_loops(self) -> None:
        trainer, fit_loop, test_loop = self.trainer, self.trainer.fit_loop, self.trainer.test_loop
        require(trainer, "_run_stage _results _logger_connector _active_loop")
        require(fit_loop, "_combined_loader _should_accumulate _can_stop_early _load_combined_loader_states")
        require(fit_loop, "_combined_loader_states_to_load _data_fetcher _results")
        require(trainer, "_run")
        require_used(fit_loop, "_mode")
        require_used(fit_loop.epoch_loop, "_batch_idx")
        require(fit_loop.epoch_loop, "_batches_that_stepped _num_ready_batches_reached _should_check_val_fx")
        require(trainer._logger_connector, "should_update_logs")
        require(fit_loop.epoch_loop.automatic_optimization, "_make_closure _training_step")
        require_used(fit_loop.epoch_loop.automatic_optimization, "_step_fn _zero_grad_fn _backward_fn")
        require(test_loop, "_evaluation_step _data_fetcher _combined_loader _is_sequential")
        require(module_of(fit_loop), "sized_len _select_data_fetcher")
        require(module_of(test_loop), "_parse_num_batches")
        require(test_loop._results, "_get_cache")
        require(module_of(test_loop._results)._Sync, "_generate_sync_fn")

    def _check_steps(self) -> None:
        function = self.trainer.state.fn.value
        if function == "fit" and not self.model.automatic_optimization:
            raise UnsupportedError("with manual optimization, the step runs backward and the optimizer.")
        steps = [getattr(self.model, f"{name}_step") for name in _STEPS.get(function, ["predict"])]
        if any(step and "dataloader_iter" in signature(step).parameters for step in steps):
            raise UnsupportedError("a step that takes dataloader_iter has no batch of its own.")


def loop_spec(trainer: Any, is_trial: bool) -> LoopSpec:
    """Signals are held only to keep ranks together, and never in a tuner's trial."""
    signals: list[int] = []
    if trainer.world_size > 1 and not is_trial:
        signals.append(signal.SIGTERM)
        # Under SLURM, this signal has the job save and requeue itself.
        if requeue := getattr(trainer.strategy.cluster_environment, "requeue_signal", None):
            signals.append(requeue)
    return LoopSpec(
        is_training=trainer.state.fn == "fit",
        is_trial=is_trial,
        acts_after_backward=is_hooked(trainer, "on_after_backward"),
        signals=signals,
        restores_signal_handlers=True,
    )


def module_of(owner: object) -> Any:
    """Finds Lightning's modules in whichever distribution the trainer is from."""
    return sys.modules[type(owner).__module__]


def evaluation_loops(trainer: Any) -> list[Any]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


def is_hooked(trainer: Any, hook: str) -> bool:
    """Whether any code of the user's runs in that hook."""
    return any(is_users(getattr(owner, hook)) for owner in (trainer.lightning_module, *trainer.callbacks))


def is_users(method: Any) -> bool:
    package = getattr(method, "__module__", "").partition(".")[0]
    return package not in ("lightning", "pytorch_lightning", "keepstep_lightning")


def probe() -> None:
    """For `python -m keepstep check`."""
    for package in filter(importlib.util.find_spec, ("lightning", "pytorch_lightning")):
        trainer = importlib.import_module(package).Trainer(accelerator="cpu", barebones=True)
        LightningHost(trainer).check(for_steps=False)
