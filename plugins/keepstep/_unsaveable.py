"""Keeps a model out of checkpoints once its weights are, or may be, spoilt."""

from typing import Any, NoReturn

from torch import nn

from keepstep._errors import CheckpointError
from keepstep._tree import ModuleTree

_ABORTED = (
    "The process groups were aborted, and NCCL then leaves the results of collectives unfinished. These may "
    "have reached the weights, so keepstep does not let them be saved."
)


class _Refusal:
    """The one hook that outlasts a job, because `except` and `finally` clauses save after it."""

    def __init__(self, module: nn.Module, reason: str) -> None:
        self._reason = reason
        self._refusing = nn.Module.register_state_dict_pre_hook(module, self)
        self._lifting = nn.Module.register_load_state_dict_post_hook(module, self._lift)

    def __call__(self, *_: Any) -> NoReturn:
        raise CheckpointError(f"{self._reason} Resume from the last checkpoint.")

    __reduce_ex__ = __call__  # for `torch.save(model)`

    def _lift(self, module: nn.Module, *_: Any) -> None:
        self._refusing.remove()
        hooks = module._load_state_dict_post_hooks = module._load_state_dict_post_hooks.copy()
        del hooks[self._lifting.id]  # from a copy, because torch is going through the original


def refuse_to_save(model: nn.Module, reason: str = _ABORTED) -> None:
    """Until `load_state_dict` gives it other weights. Any thread may call it."""
    for module in ModuleTree(model).modules:
        _Refusal(module, reason)
