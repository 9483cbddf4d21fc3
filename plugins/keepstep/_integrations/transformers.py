"""Deals with four features of transformers: generation, hub kernels, ZeRO-3's loading, and BatchEncoding."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from keepstep._patching import replaced

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def generating_alone(is_in_pass: Callable[[], bool]) -> AbstractContextManager[None]:
    """Lets a rank call `generate` within a pass although its peers do not.

    With `synced_gpus`, each new token takes a collective that every rank must join, so that is turned off.
    """
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    original = getattr(mixin, "_has_unfinished_sequences", None)
    if original is None:
        return nullcontext()

    def has_unfinished(
        model: object, is_finished: bool, synced_gpus: bool, *args: object, **kwargs: object
    ) -> object:
        return original(model, is_finished, synced_gpus and not is_in_pass(), *args, **kwargs)

    return replaced(mixin, "_has_unfinished_sequences", has_unfinished)


def keep_to_torchs_kernels(modules: Iterable[PreTrainedModel]) -> None:
    """Turns off the hub kernels of models that are still in eval mode from `from_pretrained`.

    With `kernels` installed, each change of mode would download kernels for the device that the model is now
    on. That fails with no network. And Lightning ends a validation with no call of `train()`, so training
    would go on with the kernels for inference. Kernels that the user has configured stay.
    """
    for module in modules:
        if hasattr(type(module), "reset_kernels") and module.use_kernels and not _has_chosen_kernels(module):
            module.reset_kernels()


def _has_chosen_kernels(model: PreTrainedModel) -> bool:
    """`use_kernels` does not tell: it is true by default, and the mode is then that for inference."""
    if getattr(model, "kernel_config", None) is not None:
        return True
    return model.kernels_mode not in (None, importlib.import_module("kernels").Mode.INFERENCE)


@contextmanager
def knowing_of_zero3(config: Mapping[str, object]) -> Iterator[None]:
    """Tells transformers that ZeRO-3 is on, so that `from_pretrained` loads into sharded parameters.

    transformers holds an HfDeepSpeedConfig by a weak reference, and knows of ZeRO-3 only while that is alive.
    """
    with ExitStack() as patches:
        # Without transformers or accelerate, there is nobody to tell.
        with suppress(ImportError):
            integration = importlib.import_module("transformers.integrations.deepspeed")
            if not integration.is_deepspeed_zero3_enabled():
                patches.enter_context(replaced(integration, "_hf_deepspeed_config_weak_ref", None))
                _kept_alive = integration.HfDeepSpeedConfig(config)
        yield


def encodings_as_text(batch: object) -> list[str] | None:
    """Returns what a tokenizer's BatchEncoding holds besides its items, or None for any other batch.

    Each encoding becomes JSON, because a checkpoint that loads with `weights_only` cannot hold the objects.
    """
    module = sys.modules.get("transformers.tokenization_utils_base")
    if module is None or type(batch) is not module.BatchEncoding:
        return None
    encodings = vars(batch)["_encodings"]
    if encodings is None:
        return []
    return [encoding.__getstate__().decode() for encoding in encodings]


def batch_encoding(items: Mapping[str, object], texts: Iterable[str]) -> object:
    """Builds a BatchEncoding again from its items and from the result of `encodings_as_text`."""
    encodings = []
    for text in texts:
        encoding = importlib.import_module("tokenizers").Encoding()
        encoding.__setstate__(text.encode())
        encodings.append(encoding)
    transformers = importlib.import_module("transformers")
    if not encodings:
        return transformers.BatchEncoding(items)
    return transformers.BatchEncoding(items, encoding=encodings)
