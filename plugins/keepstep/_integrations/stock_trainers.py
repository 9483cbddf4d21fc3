"""The losses of the transformers Trainer and of TRL's that are known to be a sum over independent rows."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from keepstep._integrations import stock_models
from keepstep._integrations.packing import Packing
from keepstep._integrations.stock_models import NotKnown, Weight

# `aot` and `aot_unpaired` sort the batch's pairs.
DPO_OVER_PAIRS = (
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "udpo"),
)
# A subclass that overrides one of these changes what the stock `compute_loss` computes.
_HELPERS = (
    *("_compute_loss", "_get_per_token_logps_and_entropies", "_get_last_hidden_state"),
    *("get_off_policy_mask", "get_gamma_weights"),
)


def chosen_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    return batch["completion_mask"].chunk(2)[0][:, 1:].sum()


def completion_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    return (batch["completion_mask"] * batch.get("tool_mask", 1)).sum()


GRPO: dict[str, Weight] = {
    **dict.fromkeys(["grpo", "sapo", "dr_grpo", "luspo"], "samples"),
    **dict.fromkeys(["dapo", "cispo", "vespo"], "sum"),  # over a count that was made for all generations
    "bnpo": completion_tokens,
}


def _of_trainer(trainer: Any, model: Any, inputs: Mapping[str, Any]) -> Weight:
    return stock_models.weight_of(model, inputs)


def _of_sft(trainer: Any, model: Any, inputs: Mapping[str, Any]) -> Weight:
    _require(trainer.args.loss_type in ("nll", "dft"), f"loss_type={trainer.args.loss_type!r}")
    return stock_models.causal_tokens(inputs)


def _of_dpo(trainer: Any, model: Any, inputs: Mapping[str, Any]) -> Weight:
    kinds = list(trainer.loss_types)
    if kinds == ["sft"] and not trainer.use_weighting:
        return chosen_tokens
    _require(set(kinds) <= set(DPO_OVER_PAIRS), f"loss_type={kinds}")
    return "samples"


def _of_reward(trainer: Any, model: Any, inputs: Mapping[str, Any]) -> Weight:
    return "samples"


def _of_grpo(trainer: Any, model: Any, inputs: Mapping[str, Any]) -> Weight:
    _require(trainer.loss_type in GRPO, f"loss_type={trainer.loss_type!r}")
    _require(trainer.top_entropy_quantile >= 1, "top_entropy_quantile")
    _require(not getattr(trainer, "_entropy_bonus_enabled", False), "an entropy bonus")
    return GRPO[trainer.loss_type]


def _require(is_known: bool, setting: str) -> None:
    if not is_known:
        raise NotKnown(f"with {setting}, its loss is no sum over rows that is known")


_TRAINERS: dict[str, Callable[[Any, Any, Mapping[str, Any]], Weight]] = {
    "transformers.trainer.Trainer": _of_trainer,
    "trl.trainer.sft_trainer.SFTTrainer": _of_sft,
    "trl.trainer.dpo_trainer.DPOTrainer": _of_dpo,
    "trl.trainer.reward_trainer.RewardTrainer": _of_reward,
    "trl.trainer.grpo_trainer.GRPOTrainer": _of_grpo,
}


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def classes_of(trainer: object) -> list[type]:
    """Its stock classes, the nearest first."""
    return [kind for kind in type(trainer).__mro__ if _name(kind) in _TRAINERS]


def stacks_pairs(trainer: object) -> bool:
    """Whether its batches have the chosen rows on top of the rejected ones."""
    return any(_TRAINERS[_name(kind)] in (_of_dpo, _of_reward) for kind in classes_of(trainer))


def weight_of(kind: type, trainer: Any, wrapper: Any, inputs: Mapping[str, Any]) -> Weight:
    """What the `compute_loss` of that stock class is a mean over. Raises NotKnown."""
    for name in _HELPERS:
        if hasattr(kind, name) and (
            name in vars(trainer) or getattr(type(trainer), name) != getattr(kind, name)
        ):
            raise NotKnown(f"{type(trainer).__name__} overrides {name}")
    if callable(trainer.compute_loss_func):
        raise NotKnown("it has a compute_loss_func")
    _require(not getattr(trainer, "aux_loss_enabled", False), "a router's balancing loss")
    _require(not trainer.args.use_liger_kernel, "use_liger_kernel")
    model = stock_models.inside(wrapper)
    stock_models.kind_of(model, inputs)
    if getattr(trainer, "ref_model", None) is not None:
        stock_models.kind_of(stock_models.inside(trainer.ref_model), inputs)
    return _TRAINERS[_name(kind)](trainer, model, inputs)


def require_separate_sequences(trainer: Any, batch: Mapping[str, Any]) -> None:
    """Raises NotKnown if the batch is one row of sequences, and a cut between two of them would show."""
    packing = Packing.of(batch)
    if packing is None or not packing.is_one_row:
        return
    config: Any = stock_models.inside(trainer.model).config
    is_sft = _TRAINERS[_name(classes_of(trainer)[0])] is _of_sft  # which turns the cache off
    has_cache = not is_sft and batch.get("use_cache", getattr(config, "use_cache", False))
    if config.model_type not in stock_models.PACKED or has_cache:
        raise NotKnown("a sequence of its packed row may attend to another")
    _require(not trainer.args.neftune_noise_alpha, "NEFTune on a packed row")
    if packing.predicts_across(batch):
        raise NotKnown("a sequence of its packed row has a label for its first token")
