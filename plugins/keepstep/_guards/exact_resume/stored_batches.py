"""The batch that a trainer has taken ahead from a stateful loader, in a form that a bookmark can hold."""

import io
import sys
from collections import UserDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keepstep._step.batches import fields, rebuilt, tensors

# All ranks gather all bookmarks, so a batch that is larger than this is not put into one.
_MOST_BYTES = 2**22
# The key under which a dict notes that it stands for a UserDict, such as transformers' BatchEncoding.
_KIND = "keepstep.kind"


def stored(batches: Sequence[Any]) -> Sequence[Any]:
    """Copies on the host, if they are small and load with `weights_only`. Otherwise nothing."""
    if sum(tensor.nbytes for _, tensor in tensors(batches)) > _MOST_BYTES:
        return ()
    buffer = io.BytesIO()
    try:
        copies = [_stored(batch) for batch in batches]
        torch.save(copies, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception:
        return ()
    return copies


def _stored(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)  # a view would be saved with all of its storage
    contents = fields(value)
    if contents is None:
        return value
    contents = {key: _stored(item) for key, item in contents.items()}
    kind = type(value)
    if isinstance(value, UserDict) and vars(kind()) == vars(value) | {"data": {}}:
        return contents | {_KIND: (kind.__module__, kind.__name__)}
    return rebuilt(value, contents)


def restored(value: Any) -> Any:
    """It imports nothing, and makes no object but a UserDict. If that class is unknown, a dict stays."""
    contents = fields(value)
    if contents is None:
        return value
    module, name = contents.pop(_KIND, ("", ""))
    contents = {key: restored(item) for key, item in contents.items()}
    kind = getattr(sys.modules.get(module), name, None)
    if isinstance(kind, type) and issubclass(kind, UserDict):
        return kind(contents)
    return rebuilt(value, contents)
