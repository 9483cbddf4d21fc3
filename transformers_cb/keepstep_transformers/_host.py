"""The Trainer as a Host."""

import inspect
from typing import Any

import torch.distributed as dist
from transformers import Trainer

from keepstep import UnsupportedError
from keepstep._patching import replaced
from keepstep._session import Advice, Branch, Host, HostSpec, LoopSpec, Whereabouts, unwrapped

_CONTROL = "Set `control` alike on every rank."


def advice_for(method: str) -> str:
    return f"trainer.{method} is collective: call it on every rank, not under `is_world_process_zero`."


def world_size(trainer: Any) -> int:
    """Of torch's process group, which XLA does without."""
    return int(trainer.args.world_size) if dist.is_initialized() else 1


def gathers_to_save(trainer: Any) -> bool:
    """Whether `save_model` is collective. With whole weights, one rank may well call it alone."""
    state = trainer.accelerator.state
    if trainer.is_fsdp_enabled:
        return "FULL_STATE_DICT" in str(state.fsdp_plugin.state_dict_type)
    return bool(trainer.is_deepspeed_enabled and state.deepspeed_plugin.zero_stage == 3)


_ADVICE = Advice(
    for_user_calls={
        method: advice_for(method)
        for method in ("_save_checkpoint", "save_model", "predict", "evaluate", "log")
    },
    for_trainer_calls={
        "_save_checkpoint": f"Saving a checkpoint is collective. {_CONTROL}",
        "_evaluate": f"An evaluation is collective. {_CONTROL}",
    },
)


def loop_spec(trainer: Any, is_training: bool) -> LoopSpec:
    return LoopSpec(
        is_training, acts_after_backward=seam(trainer) is not Trainer, splits_samples=_splits_samples(trainer)
    )


def _splits_samples(trainer: Any) -> bool:
    return bool(trainer.get_cp_size() * trainer.get_sp_size() > 1)


class TrainerHost(Host):
    def __init__(self, trainer: Any) -> None:
        spec = HostSpec(
            world_size(trainer),
            trainer.args.output_dir,
            remembers_state=True,
            holders=[trainer],
            advice=_ADVICE,
        )
        super().__init__(unwrapped(trainer.model), spec)
        self.trainer = trainer
        self.unlogged: dict[str, float] = {}
        self.checkpoint = ""  # the folder that was last saved or resumed from

    def wrapped(self) -> Any:
        """An evaluation that shards the model leaves `model_wrapped` as it was."""
        return self.trainer.model if self.trainer.is_fsdp_enabled else self.trainer.model_wrapped

    def optimizers(self) -> list[Any]:
        """Inside accelerate's wrapper, which hides DeepSpeed's groups."""
        optimizer = self.trainer.optimizer
        return [] if optimizer is None else [getattr(optimizer, "optimizer", optimizer)]

    def device(self) -> Any:
        return self.trainer.args.device

    def step_count(self) -> Any:
        return self.trainer.state.global_step

    def at_step(self, count: int) -> Any:
        return replaced(self.trainer.state, "global_step", count)

    def whereabouts(self) -> Whereabouts:
        return Whereabouts(checkpoint=self.checkpoint)

    def train_loaders(self) -> list[Any]:
        return [self.trainer.callback_handler.train_dataloader]

    def follows_a_metric(self) -> bool:
        return hasattr(getattr(self.trainer.lr_scheduler, "scheduler", self.trainer.lr_scheduler), "patience")

    def log_metrics(self, metrics: dict[str, float]) -> None:
        self.unlogged = metrics

    def branches(self) -> list[Branch]:
        state, best = self.trainer.state, self.trainer.args.metric_for_best_model
        stops = self.trainer.control.should_training_stop and state.global_step < state.max_steps
        metric = (
            f"The ranks have different values of metric_for_best_model={best!r}. Compute it alike on all."
        )
        return [
            Branch(f"control.should_training_stop is set only on {{ranks}}. {_CONTROL}", stops),
            Branch(
                metric,
                str(state.best_metric) if isinstance(state.best_metric, float) else "",
                "_save_checkpoint",
            ),
        ]

    def check(self, for_steps: bool) -> None:
        if (kind := self.trainer.accelerator.distributed_type) in ("XLA", "MEGATRON_LM"):
            raise UnsupportedError(f"{kind.value} runs the step and its collectives itself.")

        if for_steps:
            self._check_steps()

    def _check_steps(self) -> None:
        args = self.trainer.args
        if args.n_gpu > 1:
            raise UnsupportedError("DataParallel runs the model on threads. Launch a process for each GPU.")
        if any(word in str(args.optim).lower() for word in ("lomo", "layerwise")):
            raise UnsupportedError("an optimizer that steps during backward cannot be undone.")
        if _splits_samples(self.trainer):
            raise UnsupportedError("context and sequence parallelism split samples across ranks.")


def seam(trainer: Any) -> Any:
    """The owner of the `training_step` that runs backward: the first that calls no other."""
    owners = [owner for owner in (trainer, *type(trainer).__mro__) if "training_step" in vars(owner)]
    return next(o for o in owners if o is trainer or not _names_a_step(vars(o)["training_step"]))


def _names_a_step(function: Any) -> bool:
    codes = [getattr(inspect.unwrap(function), "__code__", None)]
    for code in filter(None, codes):
        codes += filter(inspect.iscode, code.co_consts)
    return any("training_step" in code.co_names for code in filter(None, codes))
