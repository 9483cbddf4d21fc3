"""Describes a Trainer and its loops to the core."""

from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from transformers import Trainer

from keepstep import UnsupportedError
from keepstep._patching import replaced
from keepstep._session import Advice, Branch, Host, HostSpec, LoopSpec, Whereabouts, unwrapped
from keepstep_transformers._overrides import training_step_owner
from keepstep_transformers._upstream import splits_samples

_COLLECTIVE_METHODS = ("_save_checkpoint", "save_model", "predict", "evaluate", "log")
_SET_CONTROL_ALIKE = "Set `control` alike on every rank."


def advice_for(method: str) -> str:
    """Returns what to tell a user who has called this method of the trainer on only some ranks."""
    return f"trainer.{method} is collective: call it on every rank, not under `is_world_process_zero`."


_ADVICE = Advice(
    for_user_calls={method: advice_for(method) for method in _COLLECTIVE_METHODS},
    for_trainer_calls={
        "_save_checkpoint": f"Saving a checkpoint is collective. {_SET_CONTROL_ALIKE}",
        "_evaluate": f"An evaluation is collective. {_SET_CONTROL_ALIKE}",
    },
)


def world_size(trainer: Trainer) -> int:
    """Returns the number of ranks in torch's process group. XLA has several processes and no such group."""
    if not dist.is_initialized():
        return 1
    return int(trainer.args.world_size)


def gathers_to_save(trainer: Trainer) -> bool:
    """Tells whether `save_model` is collective. With whole weights, one rank may well call it alone."""
    state = trainer.accelerator.state
    if trainer.is_fsdp_enabled:
        return "FULL_STATE_DICT" in str(state.fsdp_plugin.state_dict_type)
    return bool(trainer.is_deepspeed_enabled and state.deepspeed_plugin.zero_stage == 3)


def loop_spec(trainer: Trainer, is_training: bool) -> LoopSpec:
    # The stock `training_step` ends with backward, and any other may go on.
    acts_after_backward = training_step_owner(trainer) is not Trainer
    return LoopSpec(
        is_training, acts_after_backward=acts_after_backward, splits_samples=splits_samples(trainer)
    )


class TrainerHost(Host):
    """It serves one job. It reads the trainer anew for each answer, since `train` replaces much of that."""

    def __init__(self, trainer: Trainer) -> None:
        spec = HostSpec(
            world_size(trainer),
            trainer.args.output_dir,
            remembers_state=True,
            holders=[trainer],
            advice=_ADVICE,
        )
        super().__init__(unwrapped(trainer.model), spec)
        self.trainer = trainer
        # These metrics of keepstep's wait for the trainer's next call of `log`.
        self.unlogged: dict[str, float] = {}
        # This is the folder that was last saved, or resumed from.
        self.checkpoint = ""
        # The ranks vote just before a save, when no frame of the trainer's shows yet that one is due.
        self.is_about_to_save = False

    def wrapped(self) -> nn.Module:
        model: nn.Module = self.trainer.model_wrapped
        if self.trainer.is_fsdp_enabled:
            # An evaluation that shards the model puts it here, and leaves `model_wrapped` as it was.
            model = self.trainer.model
        return model

    def optimizers(self) -> list[Optimizer]:
        optimizer = self.trainer.optimizer
        if optimizer is None:
            return []
        # accelerate's wrapper hides DeepSpeed's groups, so the core gets what is inside.
        return [getattr(optimizer, "optimizer", optimizer)]

    def device(self) -> torch.device:
        device: torch.device = self.trainer.args.device
        return device

    def step_count(self) -> int:
        count: int = self.trainer.state.global_step
        return count

    def at_step(self, count: int) -> AbstractContextManager[None]:
        return replaced(self.trainer.state, "global_step", count)

    def whereabouts(self) -> Whereabouts:
        return Whereabouts(checkpoint=self.checkpoint)

    def train_loaders(self) -> list[object]:
        return [self.trainer.callback_handler.train_dataloader]

    def follows_a_metric(self) -> bool:
        scheduler = self.trainer.lr_scheduler
        # ReduceLROnPlateau and GreedyLR both have a patience, and accelerate may have wrapped either.
        return hasattr(getattr(scheduler, "scheduler", scheduler), "patience")

    def log_metrics(self, metrics: dict[str, float]) -> None:
        self.unlogged = metrics

    def branches(self) -> list[Branch]:
        state = self.trainer.state
        stops_early = self.trainer.control.should_training_stop and state.global_step < state.max_steps
        stopping = f"control.should_training_stop is set only on {{ranks}}. {_SET_CONTROL_ALIKE}"

        # `_save_checkpoint` has a barrier that only the ranks which have found a best step reach.
        best_metric = ""
        if isinstance(state.best_metric, float):
            best_metric = str(state.best_metric)
        name = self.trainer.args.metric_for_best_model
        ranking = (
            f"The ranks have different values of metric_for_best_model={name!r}. Compute it alike on all."
        )
        saving = _ADVICE.for_trainer_calls["_save_checkpoint"]
        return [
            Branch(stopping, stops_early),
            Branch(ranking, best_metric, inside="_save_checkpoint"),
            Branch(saving, self.is_about_to_save, inside="_maybe_log_save_evaluate"),
        ]

    def check(self, for_steps: bool) -> None:
        kind = self.trainer.accelerator.distributed_type
        if kind in ("XLA", "MEGATRON_LM"):
            raise UnsupportedError(f"{kind.value} runs the step and its collectives itself.")
        if for_steps:
            self._check_steps()

    def _check_steps(self) -> None:
        args = self.trainer.args
        if args.n_gpu > 1:
            raise UnsupportedError("DataParallel runs the model on threads. Launch a process for each GPU.")
        optimizer = str(args.optim).lower()
        if "lomo" in optimizer or "layerwise" in optimizer:
            raise UnsupportedError("an optimizer that steps during backward cannot be undone.")
        if splits_samples(self.trainer):
            raise UnsupportedError("context and sequence parallelism split samples across ranks.")
