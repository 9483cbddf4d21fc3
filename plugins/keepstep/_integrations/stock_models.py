"""The models of transformers whose loss is known to be a mean over rows that do not depend on each other.

The batch of such a model can be split without a declaration from the user. A model is *stock* if all the code
that its forward runs is a library's. Each listed model has a test against the gradient of the unsplit batch,
and none may be added without one.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor, nn

from keepstep._tree import unwrapped
from keepstep._weights import TokenCount

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A known loss is described by the `weight=` with which a user would have declared it.
Weight = Literal["samples", "sum"] | Callable[[Any], Tensor]

# The names in these lists are values of a config's `model_type`.
# fmt: off
# If they are given no cache, these decoders keep the sequences of a packed row apart.
PACKED = (
    "llama", "mistral", "mixtral", "ministral", "ministral3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe",
    "gemma", "gemma2", "gemma3_text", "phi", "phi3", "phimoe", "gpt2", "gpt_neo", "gpt_neox", "gptj",
    "gpt_bigcode", "gpt_oss", "opt", "codegen", "starcoder2", "stablelm", "olmo", "olmo2", "olmo3", "olmoe",
    "granite", "granitemoe", "cohere", "cohere2", "smollm3", "glm", "glm4", "glm4_moe", "deepseek_v3",
    "nemotron", "exaone4", "seed_oss", "apertus", "arcee", "helium", "xglm", "biogpt", "ernie4_5",
)
_DECODERS = (
    *PACKED,
    "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "bloom", "falcon", "mpt", "lfm2", "mamba",
    "falcon_mamba",
)
_ENCODERS = (
    "bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra", "deberta", "deberta-v2",
    "modernbert", "camembert", "mpnet", "esm", "ernie", "eurobert",
)
_SEQ2SEQ = (
    "t5", "mt5", "umt5", "longt5", "bart", "mbart", "marian", "pegasus", "m2m_100", "blenderbot", "plbart",
)
# fmt: on

# Each key is a task, and names the table in transformers' `modeling_auto` that has the model's class.
KNOWN = {
    "CAUSAL_LM": _DECODERS,
    "MASKED_LM": _ENCODERS,
    "SEQ_TO_SEQ_CAUSAL_LM": _SEQ2SEQ,
    "SPEECH_SEQ_2_SEQ": ("whisper",),
    "SEQUENCE_CLASSIFICATION": (*_ENCODERS, *_DECODERS, "bart", "t5"),
    "TOKEN_CLASSIFICATION": (*_ENCODERS, *_DECODERS),
    "IMAGE_CLASSIFICATION": ("vit", "deit", "beit", "swin", "swinv2", "convnext", "convnextv2", "dinov2"),
}

_PACKAGES = ("torch", "transformers", "accelerate", "deepspeed", "peft", "bitsandbytes", "trl", "kernels")
_SETTINGS_THAT_COUPLE_ROWS = ("output_router_logits", "z_loss_coefficient", "apply_spec_augment")


@dataclass(frozen=True)
class UnknownLoss:
    """The answer for a loss that may not be split. Its `reason` follows "because" in the user's error."""

    reason: str


def is_stock(function: object) -> bool:
    """Tells whether a callable is keepstep's, or from a library that stock models are made of."""
    while type(function) is functools.partial:
        function = function.func
    function = getattr(function, "__func__", function)
    # A decorator copies `__module__` from what it wraps, but its globals still show where it was written.
    module = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    package = module.partition(".")[0]
    return package in _PACKAGES or package.startswith("keepstep")


def found_in(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the outermost models of transformers among `modules`, whether or not their loss is known."""
    models = [module for module in modules if _stock_class(module) is not None]
    inner: set[int] = set()
    for model in models:
        for child in model.children():
            inner.update(id(module) for module in child.modules())
    return [model for model in models if id(model) not in inner]


def inside(wrapper: nn.Module) -> PreTrainedModel | UnknownLoss:
    """Returns the model that does the work of a call, beneath engines and LoRA adapters."""
    model: PreTrainedModel = unwrapped(wrapper)
    is_peft = type(model).__module__.startswith("peft.") or hasattr(type(model), "get_base_model")
    if not is_peft:
        return model
    adapters = {str(getattr(config.peft_type, "value", "")) for config in model.peft_config.values()}
    if adapters != {"LORA"} or not is_stock(type(model).forward):
        return UnknownLoss(f"its adapter, {', '.join(sorted(adapters))}, is not on the list of known ones")
    return unwrapped(model.get_base_model())


def task_of(model: PreTrainedModel, inputs: Mapping[str, object]) -> str | UnknownLoss:
    """Returns the model's key in `KNOWN`, if it computes each row of these inputs by itself."""
    stock = _stock_class(model)
    if stock is None:
        return UnknownLoss(f"{type(model).__name__} is no stock model of transformers")
    task = _listed_task(stock, model.config.model_type)
    if task is None:
        return UnknownLoss(f"the loss of {stock.__name__} is not on the list of known ones")
    if not _has_stock_forward(model):
        return UnknownLoss(f"the forward of {type(model).__name__} is not the stock one")
    if "_loss_function" in vars(model) and not is_stock(vars(model)["_loss_function"]):
        return UnknownLoss(f"{type(model).__name__} has a loss_function of yours")
    for setting in _SETTINGS_THAT_COUPLE_ROWS:
        if inputs.get(setting) or getattr(model.config, setting, None):
            return UnknownLoss(f"{setting} adds a term or a mask that depends on the whole batch")
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or not is_stock(type(layer).forward):
            return UnknownLoss(f"its {type(layer).__name__} may make a row depend on the others")
    return task


def weight_of(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> Weight | UnknownLoss:
    """Returns what the model's own loss of these inputs is a mean over."""
    task = task_of(model, inputs)
    if isinstance(task, UnknownLoss):
        return task
    labels = inputs.get("labels")
    if labels is None:
        return UnknownLoss("the model is given no labels")
    if task == "CAUSAL_LM":
        return causal_tokens(inputs)
    if task not in ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION"):
        return TokenCount()
    # Regression and multi-label classification count every row. Only cross-entropy can ignore a label.
    if labels.is_floating_point() or model.config.num_labels == 1:
        return "samples"
    if model.config.problem_type not in (None, "single_label_classification"):
        return "samples"
    return TokenCount()


def causal_tokens(inputs: Mapping[str, object]) -> TokenCount:
    """Returns the count of the tokens that a causal language model predicts."""
    if inputs.get("shift_labels") is not None:
        return TokenCount("shift_labels")
    return TokenCount(shifted=True)


def _stock_class(module: nn.Module) -> type | None:
    """Returns the nearest base class that is a model of transformers."""
    if not hasattr(type(module), "config_class"):
        return None
    for base in type(module).__mro__:
        if base.__module__.startswith("transformers.models."):
            return base
    return None


def _listed_task(stock: type, model_type: str) -> str | None:
    tables = importlib.import_module("transformers.models.auto.modeling_auto")
    for task, model_types in KNOWN.items():
        if model_type not in model_types:
            continue
        class_names = getattr(tables, f"MODEL_FOR_{task}_MAPPING_NAMES").get(model_type)
        if isinstance(class_names, str):
            class_names = [class_names]
        if class_names and stock.__name__ in class_names:
            return task
    return None


def _has_stock_forward(model: nn.Module) -> bool:
    """Looks at the class's forward, and at any that has been put on the instance."""
    on_instance = vars(model).get("forward")
    while on_instance is not None and type(on_instance).__module__.startswith("keepstep"):
        on_instance = on_instance.__wrapped__
    # accelerate keeps the forward that it has wrapped for mixed precision as `_original_forward`.
    forwards = [type(model).forward, vars(model).get("_original_forward"), on_instance]
    return all(is_stock(forward) for forward in forwards if forward is not None)
