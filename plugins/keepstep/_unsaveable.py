"""Keeps a model out of checkpoints once its weights are, or may be, spoilt."""

from typing import NoReturn

from torch import nn

from keepstep._errors import CheckpointError
from keepstep._tree import ModuleTree

_ABORTED = (
    "The process groups were aborted, and NCCL then leaves the results of collectives unfinished. These may "
    "have reached the weights, so keepstep does not let them be saved."
)


class _SaveBlocker:
    """Makes one module's `state_dict()` raise until weights are loaded into it.

    It is the only hook that outlasts a job, because users save in `except` and `finally` clauses.
    """

    def __init__(self, module: nn.Module, reason: str) -> None:
        self._reason = reason
        # The methods are taken from the class, because a scripted module's own refuse to register hooks.
        self._save_handle = nn.Module.register_state_dict_pre_hook(module, self)
        self._load_handle = nn.Module.register_load_state_dict_post_hook(module, self._lift)

    def __call__(self, *_: object) -> NoReturn:
        raise CheckpointError(f"{self._reason} Resume from the last checkpoint.")

    # `torch.save(model)` calls no `state_dict()`, but it pickles the module's hooks.
    __reduce_ex__ = __call__

    def _lift(self, module: nn.Module, *_: object) -> None:
        self._save_handle.remove()
        # Torch is iterating over the load hooks, so this one is deleted from a copy of them.
        load_hooks = module._load_state_dict_post_hooks.copy()
        del load_hooks[self._load_handle.id]
        module._load_state_dict_post_hooks = load_hooks


def refuse_to_save(model: nn.Module, reason: str = _ABORTED) -> None:
    """Makes a save of the model or of any part raise, until `load_state_dict` gives it other weights.

    Any thread may call it.
    """
    for module in ModuleTree(model).modules:
        _SaveBlocker(module, reason)
