"""The batch that a trainer has taken ahead from a stateful loader, in a form that a bookmark can hold."""

import io
from collections.abc import Sequence

import torch
from torch import Tensor

from keepstep._containers.batches import fields, rebuilt, tensors
from keepstep._integrations import transformers

# All ranks gather all bookmarks, so a batch that is larger than this is not put into one.
_MOST_BYTES = 2**22
# A dict with this key stands for a BatchEncoding, which `weights_only` would refuse.
_ENCODINGS = "keepstep.encodings"


def stored(batches: Sequence[object]) -> Sequence[object]:
    """Returns copies on the host if they are small and load with `weights_only`, and else nothing."""
    if sum(tensor.nbytes for _, tensor in tensors(batches)) > _MOST_BYTES:
        return ()
    buffer = io.BytesIO()
    try:
        copies = [_stored(batch) for batch in batches]
        torch.save(copies, buffer)
        if buffer.tell() > _MOST_BYTES:
            return ()
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except Exception:
        return ()
    return copies


def _stored(value: object) -> object:
    if isinstance(value, Tensor):
        # A view would be saved with all of its storage.
        return value.detach().to("cpu", copy=True)
    contents = fields(value)
    if contents is None:
        return value
    contents = {key: _stored(item) for key, item in contents.items()}
    encodings = transformers.encodings_as_text(value)
    if encodings is not None:
        return contents | {_ENCODINGS: encodings}
    return rebuilt(value, contents)


def restored(value: object) -> object:
    """Turns one of the stored batches back into what the loader had given."""
    contents = fields(value)
    if contents is None:
        return value
    encodings = contents.pop(_ENCODINGS, None)
    contents = {key: restored(item) for key, item in contents.items()}
    if encodings is not None:
        return transformers.batch_encoding(contents, encodings)
    return rebuilt(value, contents)
