"""The methods of a storage whose CUDA branches a CPU build leaves out. FSDP frees parameters with them."""

import torch

from support.simcuda._native import native

_resize_on_host = torch.UntypedStorage.resize_


def install() -> None:
    torch.UntypedStorage.resize_ = _resize
    torch.UntypedStorage.to = _to
    torch.UntypedStorage.clone = _clone


def _resize(storage, size):
    if storage.device.type != "cuda":
        return _resize_on_host(storage, size)
    try:
        native.resize_storage(storage._cdata, size)
    except RuntimeError as error:
        # Only torch's own bindings turn its C++ errors into their Python types.
        if "out of memory" in str(error):
            raise torch.OutOfMemoryError(str(error).splitlines()[0]) from None
        raise
    return storage


def _to(storage, *, device, non_blocking=False, copy=False):
    values = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return values.to(device, copy=copy).untyped_storage()


def _clone(storage):
    return _to(storage, device=storage.device, copy=True)
