"""Hugging Face's `datasets`."""

from typing import Any


def forget_loaded_state(dataset: Any) -> None:
    """Its streams start every later epoch from the state that was loaded, unless `set_epoch` is called."""
    for each in (dataset, *getattr(dataset, "__dict__", {}).values()):
        if type(each).__module__.startswith("datasets.") and hasattr(each, "_starting_state_dict"):
            each._starting_state_dict = None
