"""The losses of the transformers Trainer and of TRL's that are known to be a sum over independent rows.

As with `stock_models`, each listed loss has a test against the gradient of the unsplit batch. Classes are
matched by name, so that asking about a trainer does not import TRL.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn

from keepstep._integrations import stock_models
from keepstep._integrations.packing import Packing
from keepstep._integrations.stock_models import UnknownLoss, Weight

if TYPE_CHECKING:
    from transformers import Trainer

_TRAINER = "transformers.trainer.Trainer"
_SFT = "trl.trainer.sft_trainer.SFTTrainer"
_DPO = "trl.trainer.dpo_trainer.DPOTrainer"
_REWARD = "trl.trainer.reward_trainer.RewardTrainer"
_GRPO = "trl.trainer.grpo_trainer.GRPOTrainer"

# fmt: off
# These values of DPO's `loss_type` are means over pairs. `aot` and `aot_unpaired` are not: they sort them.
DPO_OVER_PAIRS = (
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard",
    "apo_zero", "apo_down", "discopop", "udpo",
)
# fmt: on

# A subclass that overrides one of these changes what the stock `compute_loss` computes.
_METHODS_OF_THE_LOSS = (
    "_compute_loss",
    "_get_per_token_logps_and_entropies",
    "_get_last_hidden_state",
    "get_off_policy_mask",
    "get_gamma_weights",
    # Before TRL 0.29, DPO's loss is made of these.
    "get_batch_loss_metrics",
    "concatenated_inputs",
    "concatenated_forward",
    "compute_ref_log_probs",
    "dpo_loss",
)


def chosen_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """Counts the predicted tokens in the chosen half of a DPO batch."""
    chosen = batch["completion_mask"].chunk(2)[0]
    return chosen[:, 1:].sum()


def completion_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """Counts the tokens of a GRPO batch that the model, and not a tool, has written."""
    return (batch["completion_mask"] * batch.get("tool_mask", 1)).sum()


# The keys are values of GRPO's `loss_type`. A "sum" is divided by a count that was made for all generations
# beforehand, so it does not depend on the batch.
GRPO: dict[str, Weight] = {
    "grpo": "samples",
    "sapo": "samples",
    "dr_grpo": "samples",
    "luspo": "samples",
    "dapo": "sum",
    "cispo": "sum",
    "vespo": "sum",
    "bnpo": completion_tokens,
}


def classes_of(trainer: object) -> list[type[Trainer]]:
    """Returns the stock classes that a trainer inherits from, the nearest first."""
    return [base for base in type(trainer).__mro__ if _name(base) in (_TRAINER, _SFT, _DPO, _REWARD, _GRPO)]


def stacks_pairs(trainer: object) -> bool:
    """Tells whether the trainer's batches have the chosen rows on top of the rejected ones."""
    return any(_name(stock) in (_DPO, _REWARD) and not _is_older_dpo(stock) for stock in classes_of(trainer))


def _is_older_dpo(stock: type) -> bool:
    """Before TRL 0.29, a batch of DPO's has a row for each pair, and the trainer stacks them itself."""
    return hasattr(stock, "concatenated_forward")


def weight_of(
    stock: type, trainer: Trainer, wrapper: nn.Module, inputs: Mapping[str, Tensor]
) -> Weight | UnknownLoss:
    """Returns what the `compute_loss` of the class `stock` is a mean over, when it is given these inputs."""
    if unknown := _check_trainer(stock, trainer):
        return unknown
    if unknown := check_model(wrapper, inputs):
        return unknown
    reference = getattr(trainer, "ref_model", None)
    if reference is not None and (unknown := check_model(reference, inputs)):
        return unknown

    if _name(stock) == _SFT:
        return _weight_of_sft(trainer, inputs)
    if _is_older_dpo(stock):
        return _weight_of_older_dpo(trainer)
    if _name(stock) == _DPO:
        return _weight_of_dpo(trainer)
    if _name(stock) == _REWARD:
        return "samples"
    if _name(stock) == _GRPO:
        return _weight_of_grpo(trainer)
    return stock_models.weight_of(stock_models.inside(wrapper), inputs)


def check_model(wrapper: nn.Module, inputs: Mapping[str, object]) -> UnknownLoss | None:
    """Returns None if the model inside `wrapper` computes each row of these inputs by itself."""
    model = stock_models.inside(wrapper)
    if isinstance(model, UnknownLoss):
        return model
    task = stock_models.task_of(model, inputs)
    if isinstance(task, UnknownLoss):
        return task
    return None


def check_packed_row(trainer: Trainer, batch: Mapping[str, Tensor]) -> UnknownLoss | None:
    """Returns None unless the batch is one row of sequences, and a cut between two would change the loss."""
    packing = Packing.of(batch)
    if packing is None or not packing.is_one_row:
        return None
    model = stock_models.inside(trainer.model)
    if isinstance(model, UnknownLoss):
        return model
    # SFTTrainer turns the cache off, whatever the batch and the config say.
    is_sft = _name(classes_of(trainer)[0]) == _SFT
    has_cache = not is_sft and batch.get("use_cache", getattr(model.config, "use_cache", False))
    if model.config.model_type not in stock_models.PACKED or has_cache:
        return UnknownLoss("a sequence of its packed row may attend to another")
    if trainer.args.neftune_noise_alpha:
        return _unknown_with("NEFTune on a packed row")
    if packing.predicts_across(batch):
        return UnknownLoss("a sequence of its packed row has a label for its first token")
    return None


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _unknown_with(setting: str) -> UnknownLoss:
    return UnknownLoss(f"with {setting}, its loss is no sum over rows that is known")


def _check_trainer(stock: type, trainer: Trainer) -> UnknownLoss | None:
    """Looks for the ways in which any trainer can be given another loss than the stock one."""
    for name in _METHODS_OF_THE_LOSS:
        if not hasattr(stock, name):
            continue
        if name in vars(trainer) or getattr(type(trainer), name) != getattr(stock, name):
            return UnknownLoss(f"{type(trainer).__name__} overrides {name}")
    if callable(trainer.compute_loss_func) and not _has_stock_dft(stock, trainer):
        return UnknownLoss("it has a compute_loss_func")
    if getattr(trainer, "aux_loss_enabled", False):
        return _unknown_with("a router's balancing loss")
    for setting in ("use_liger_kernel", "use_liger_loss"):
        if getattr(trainer.args, setting, False):
            return _unknown_with(setting)
    return None


def _has_stock_dft(stock: type, trainer: Trainer) -> bool:
    """An older SFTTrainer makes its own `dft_loss` the trainer's `compute_loss_func`."""
    own = getattr(sys.modules[stock.__module__], "dft_loss", None)
    return _name(stock) == _SFT and trainer.compute_loss_func is own


def _weight_of_sft(trainer: Trainer, inputs: Mapping[str, object]) -> Weight | UnknownLoss:
    # Some releases of TRL 1 have `chunked_nll`, which is `nll` computed for a few tokens at a time.
    if trainer.args.loss_type not in ("nll", "chunked_nll", "dft"):
        return _unknown_with(f"loss_type={trainer.args.loss_type!r}")
    return stock_models.causal_tokens(inputs)


def _weight_of_dpo(trainer: Trainer) -> Weight | UnknownLoss:
    loss_types = list(trainer.loss_types)
    if loss_types == ["sft"] and not trainer.use_weighting:
        return chosen_tokens
    if not set(loss_types) <= set(DPO_OVER_PAIRS):
        return _unknown_with(f"loss_type={loss_types}")
    return "samples"


def _weight_of_older_dpo(trainer: Trainer) -> Weight | UnknownLoss:
    # Here `bco_pair` keeps a running mean of the batches' rewards.
    if not set(trainer.loss_type) <= set(DPO_OVER_PAIRS) - {"bco_pair"}:
        return _unknown_with(f"loss_type={list(trainer.loss_type)}")
    if trainer.args.rpo_alpha is not None:
        return _unknown_with("rpo_alpha")
    if trainer.padding_free:
        return _unknown_with("padding_free")
    return "samples"


def _weight_of_grpo(trainer: Trainer) -> Weight | UnknownLoss:
    if trainer.loss_type not in GRPO:
        return _unknown_with(f"loss_type={trainer.loss_type!r}")
    if trainer.top_entropy_quantile < 1:
        return _unknown_with("top_entropy_quantile")
    if getattr(trainer, "_entropy_bonus_enabled", False):
        return _unknown_with("an entropy bonus")
    return GRPO[trainer.loss_type]
