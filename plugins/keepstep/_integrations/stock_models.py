"""The models of transformers whose loss is known to be a mean over rows that do not depend on each other.

Each has a test against the gradient of the unsplit batch, and none may be added without one.
"""

import functools
import importlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from torch import nn

from keepstep._tree import unwrapped
from keepstep._weights import TokenCount

Weight = Literal["samples", "sum"] | Callable[[Any], Any]  # as the user would declare it

# These are values of `model_type`. Given no cache, these decoders keep the sequences of a packed row apart.
PACKED = (
    *("llama", "mistral", "mixtral", "ministral", "ministral3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("gemma", "gemma2", "gemma3_text", "phi", "phi3", "phimoe", "gpt2", "gpt_neo", "gpt_neox", "gptj"),
    *(
        "gpt_bigcode",
        "gpt_oss",
        "opt",
        "codegen",
        "starcoder2",
        "stablelm",
        "olmo",
        "olmo2",
        "olmo3",
        "olmoe",
    ),
    *("granite", "granitemoe", "cohere", "cohere2", "smollm3", "glm", "glm4", "glm4_moe", "deepseek_v3"),
    *("nemotron", "exaone4", "seed_oss", "apertus", "arcee", "helium", "xglm", "biogpt", "ernie4_5"),
)
_DECODERS = (
    *PACKED,
    *(
        "qwen3_next",
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "bloom",
        "falcon",
        "mpt",
        "lfm2",
        "mamba",
        "falcon_mamba",
    ),
)
_ENCODERS = (
    *("bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra", "deberta", "deberta-v2"),
    *("modernbert", "camembert", "mpnet", "esm", "ernie", "eurobert"),
)
_SEQ2SEQ = (
    "t5",
    "mt5",
    "umt5",
    "longt5",
    "bart",
    "mbart",
    "marian",
    "pegasus",
    "m2m_100",
    "blenderbot",
    "plbart",
)
# By the table in transformers' `modeling_auto` that has the class, where it has one.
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
_ADDED_TERMS = ("output_router_logits", "z_loss_coefficient", "apply_spec_augment")


class NotKnown(Exception):
    """The message says why, and can follow "because"."""


def is_stock(function: Any) -> bool:
    """Whether a function or an object is keepstep's, or of a library that stock models are made of."""
    while type(function) is functools.partial:
        function = function.func
    function = getattr(function, "__func__", function)
    # A decorator copies `__module__` from what it wraps, and leaves the globals as they are.
    module = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    package = module.partition(".")[0]
    return package in _PACKAGES or package.startswith("keepstep")


def _stock_class(module: nn.Module) -> type | None:
    if not hasattr(type(module), "config_class"):
        return None
    return next((k for k in type(module).__mro__ if k.__module__.startswith("transformers.models.")), None)


def found_in(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The outermost models of transformers, whether or not their loss is known."""
    found = [each for each in modules if _stock_class(each)]
    inner = {id(part) for each in found for child in each.children() for part in child.modules()}
    return [each for each in found if id(each) not in inner]


def inside(wrapper: nn.Module) -> nn.Module:
    """The model that does the work of a call, within engines and LoRA adapters."""
    model: Any = unwrapped(wrapper)
    if type(model).__module__.startswith("peft.") or hasattr(type(model), "get_base_model"):
        kinds = {str(getattr(each.peft_type, "value", "")) for each in model.peft_config.values()}
        if kinds != {"LORA"} or not is_stock(type(model).forward):
            raise NotKnown(f"its adapter, {', '.join(sorted(kinds))}, is not on the list of known ones")
        return unwrapped(model.get_base_model())
    return model  # type: ignore[no-any-return]


def kind_of(model: Any, inputs: Mapping[str, Any]) -> str:
    """Its key in `KNOWN`. Raises NotKnown unless it computes each row of these inputs by itself."""
    stock = _stock_class(model)
    if stock is None:
        raise NotKnown(f"{type(model).__name__} is no stock model of transformers")
    tables = importlib.import_module("transformers.models.auto.modeling_auto")
    name = model.config.model_type
    kinds = [kind for kind, names in KNOWN.items() if name in names]
    kinds = [each for each in kinds if stock.__name__ in _as_tuple(getattr(tables, _table(each)).get(name))]
    if not kinds:
        raise NotKnown(f"the loss of {stock.__name__} is not on the list of known ones")
    forwards = [type(model).forward, vars(model).get("_original_forward"), _beneath_patches(model)]
    if not all(map(is_stock, filter(None, forwards))):
        raise NotKnown(f"the forward of {type(model).__name__} is not the stock one")
    if not is_stock(vars(model).get("_loss_function", is_stock)):
        raise NotKnown(f"{type(model).__name__} has a loss_function of yours")
    for setting in _ADDED_TERMS:
        if inputs.get(setting) or getattr(model.config, setting, None):
            raise NotKnown(f"{setting} adds a term or a mask that depends on the whole batch")
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or not is_stock(type(layer).forward):
            raise NotKnown(f"its {type(layer).__name__} may make a row depend on the others")
    return kinds[0]


def _table(kind: str) -> str:
    return f"MODEL_FOR_{kind}_MAPPING_NAMES"


def _as_tuple(names: Any) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names or ())


def _beneath_patches(model: nn.Module) -> Any:
    """The instance's own forward, if it has one that is not keepstep's."""
    forward = vars(model).get("forward")
    while type(forward).__module__.startswith("keepstep"):
        forward = forward.__wrapped__  # type: ignore[union-attr]
    return forward


def weight_of(model: Any, inputs: Mapping[str, Any]) -> Weight:
    """What the model's own loss is a mean over. Raises NotKnown."""
    kind = kind_of(model, inputs)
    labels = inputs.get("labels")
    if labels is None:
        raise NotKnown("the model is given no labels")
    if kind == "CAUSAL_LM":
        return causal_tokens(inputs)
    if kind not in ("SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION"):
        return TokenCount()
    if labels.is_floating_point() or model.config.num_labels == 1:
        return "samples"
    if model.config.problem_type not in (None, "single_label_classification"):
        return "samples"
    return TokenCount()


def causal_tokens(inputs: Mapping[str, Any]) -> TokenCount:
    if inputs.get("shift_labels") is not None:
        return TokenCount("shift_labels")
    return TokenCount(shifted=True)
