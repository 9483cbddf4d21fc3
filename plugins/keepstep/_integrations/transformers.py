"""transformers' generation, its hub kernels, its tokenizers' batches, and its record of ZeRO-3."""

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from torch import nn

from keepstep._patching import replaced


def generating_alone(is_in_pass: Callable[[], bool]) -> AbstractContextManager[None]:
    """Within a pass, turns off `synced_gpus`, which needs every rank to call `generate`."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if (original := getattr(mixin, "_has_unfinished_sequences", None)) is None:
        return nullcontext()

    def has_unfinished(model: Any, is_finished: bool, synced_gpus: bool, *args: Any, **kwargs: Any) -> Any:
        return original(model, is_finished, synced_gpus and not is_in_pass(), *args, **kwargs)

    return replaced(mixin, "_has_unfinished_sequences", has_unfinished)


def _has_chosen_kernels(model: Any) -> bool:
    """`use_kernels` is true by default, and the mode is then that for inference."""
    if getattr(model, "kernel_config", None) is not None:
        return True
    return model.kernels_mode not in (None, importlib.import_module("kernels").Mode.INFERENCE)


def keep_to_torchs_kernels(modules: Iterable[nn.Module]) -> None:
    """For models that are still in eval from `from_pretrained`, before they are woken.

    With `kernels` installed, each change of mode would download kernels for the device that the model is now
    on. That fails with no network. And Lightning ends a validation with no call of `train()`, so training
    would go on with the kernels for inference. Kernels that the user has configured stay.
    """
    for module in modules:
        model: Any = module
        if hasattr(type(model), "reset_kernels") and model.use_kernels and not _has_chosen_kernels(model):
            model.reset_kernels()


@contextmanager
def knowing_of_zero3(config: Mapping[str, Any]) -> Iterator[None]:
    """transformers knows of ZeRO-3 only while an HfDeepSpeedConfig is alive."""
    with ExitStack() as patches:
        with suppress(ImportError):  # of transformers, or of accelerate
            integration = importlib.import_module("transformers.integrations.deepspeed")
            if not integration.is_deepspeed_zero3_enabled():
                patches.enter_context(replaced(integration, "_hf_deepspeed_config_weak_ref", None))
                _alive = integration.HfDeepSpeedConfig(config)
        yield


def encodings_as_text(batch: object) -> list[str] | None:
    """What a BatchEncoding holds besides its items, as JSON. None for anything else."""
    module = sys.modules.get("transformers.tokenization_utils_base")
    if module is None or type(batch) is not module.BatchEncoding:
        return None
    return [each.__getstate__().decode() for each in vars(batch)["_encodings"] or ()]


def batch_encoding(items: dict[str, Any], encodings: Iterable[str]) -> object:
    parsed = []
    for text in encodings:
        parsed.append(importlib.import_module("tokenizers").Encoding())
        parsed[-1].__setstate__(text.encode())
    return importlib.import_module("transformers").BatchEncoding(items, encoding=parsed or None)
