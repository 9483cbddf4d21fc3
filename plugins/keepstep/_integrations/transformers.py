"""transformers' generation, and its record of ZeRO-3."""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from keepstep._patching import replaced


def generating_alone(is_in_pass: Callable[[], bool]) -> AbstractContextManager[None]:
    """Within a pass, turns off `synced_gpus`, which needs every rank to call `generate`."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if (original := getattr(mixin, "_has_unfinished_sequences", None)) is None:
        return nullcontext()

    def has_unfinished(model: Any, is_finished: bool, synced_gpus: bool, *args: Any, **kwargs: Any) -> Any:
        return original(model, is_finished, synced_gpus and not is_in_pass(), *args, **kwargs)

    return replaced(mixin, "_has_unfinished_sequences", has_unfinished)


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
