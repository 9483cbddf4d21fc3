"""The session's state as one string, for a checkpoint whose keys must be known before it is loaded.

torch.distributed.checkpoint reads only the keys that the running job has, and fails on one that its files
lack. The state's own keys come and go with the remedies in use, so they must not show there.
"""

import base64
import io

import torch


def entry_as_text(entry: dict[str, object]) -> str:
    file = io.BytesIO()
    torch.save(entry, file)
    return base64.b64encode(file.getvalue()).decode()


def entry_from_text(text: str) -> object:
    """Returns None for a damaged one, which `Session.load_state_dict` then warns of."""
    try:
        return torch.load(io.BytesIO(base64.b64decode(text)), map_location="cpu", weights_only=True)
    except Exception:
        return None
