"""Makes rank SHORT_RANK of an unmodified command run out of memory, if this folder is on PYTHONPATH.

From its second batch on, a Llama has room for ROOM_FOR_ROWS rows of live activations in all of its MLPs.
"""

import os

_LAYERS = 4

if os.environ.get("RANK", "0") == os.environ.get("SHORT_RANK"):
    import torch
    from torch.multiprocessing.reductions import StorageWeakRef

    _silu = torch.nn.functional.silu
    _activations = []

    def _limited_silu(tensor, inplace=False):
        live = sum(rows for storage, rows in _activations if not storage.expired())
        if len(_activations) >= 2 * _LAYERS and live + len(tensor) > int(os.environ["ROOM_FOR_ROWS"]):
            raise torch.OutOfMemoryError("CUDA out of memory. (over the budget)")
        result = _silu(tensor, inplace)
        _activations.append((StorageWeakRef(result.untyped_storage()), len(result)))
        return result

    torch.nn.functional.silu = _limited_silu
