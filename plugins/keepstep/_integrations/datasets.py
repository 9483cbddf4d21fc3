"""Corrects how the streams of Hugging Face's `datasets` behave after a resume."""


def forget_loaded_state(dataset: object) -> None:
    """Makes the next epoch of a resumed stream begin at its first sample.

    Unless `set_epoch` is called, a stream starts every later epoch from the state that was loaded into it.
    The stream may be `dataset` itself, or an attribute of a dataset that wraps it.
    """
    attributes = getattr(dataset, "__dict__", {}).values()
    for stream in (dataset, *attributes):
        if type(stream).__module__.startswith("datasets.") and hasattr(stream, "_starting_state_dict"):
            stream._starting_state_dict = None
