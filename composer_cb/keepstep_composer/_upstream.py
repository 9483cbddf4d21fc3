"""Every private name of Composer that keepstep uses."""

import importlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import IO, Any

import composer
from composer import Callback, State

from keepstep._errors import UnsupportedError
from keepstep._patching import replaced

_trainer: Any = importlib.import_module("composer.trainer.trainer")


def _require(*names: str) -> None:
    if missing := [name for name in names if not hasattr(_trainer, name)]:
        raise UnsupportedError(
            f"Composer {composer.__version__} has no {', '.join(missing)}. keepstep is tested with 0.32.1."
        )


def probe_sync_hooks() -> None:
    _require("_readd_fsdp_sync_hooks", "generate_oom_hook", "patch_unshard_for_automicrobatching")


def vote(state: State) -> Callable[..., None]:
    """One round of Composer's vote, which raises if a peer is out of memory. Collective."""
    hook: Callable[..., None] = _trainer.generate_oom_hook(state.device)
    return hook


def remove_sync_hooks(state: State) -> None:
    """Finds the hooks on the modules, because `composer.checkpoint.load` loses their handles."""
    code = vote(state).func.__code__  # type: ignore[attr-defined]
    for module in state.model.modules():
        for hooks in (module._forward_pre_hooks, module._backward_pre_hooks, module._backward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(getattr(hook, "func", None), "__code__", None) is code:
                    del hooks[key]
    state.automicrobatch_fsdp_hook_handles = []
    _trainer.patch_unshard_for_automicrobatching(auto_microbatch_size_found=True)


@contextmanager
def sync_hooks(state: State) -> Iterator[None]:
    """Installs Composer's hooks once on each of `state.fsdp_modules`."""
    remove_sync_hooks(state)
    state.automicrobatch_fsdp_hook_handles = _trainer._readd_fsdp_sync_hooks(state.fsdp_modules, vote(state))
    try:
        yield
    finally:
        if state.automicrobatch_fsdp_hook_handles:
            remove_sync_hooks(state)


@contextmanager
def optional_in_resumption_files(callbacks: Sequence[Callback]) -> Iterator[None]:
    """`composer.checkpoint.load` raises KeyError for a callback that its file does not list."""

    def load(file: IO[bytes]) -> Any:
        loaded = pickle.load(file)
        if isinstance(loaded, dict) and "callbacks" in loaded:
            blanks: dict[str, Any] = {type(callback).__qualname__: {} for callback in callbacks}
            loaded["callbacks"] = list((blanks | dict(loaded["callbacks"])).items())
        return loaded

    try:
        loader = importlib.import_module("composer.checkpoint.load")
    except ImportError:
        yield
        return
    with replaced(loader, "pickle", SimpleNamespace(load=load)):
        yield
