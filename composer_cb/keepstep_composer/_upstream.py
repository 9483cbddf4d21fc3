"""Private names of Composer's modules. Those of its Trainer are probed in `_host`."""

import importlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from composer import Callback, State

from keepstep._patching import replaced, require, wrapped

_trainer: Any = importlib.import_module("composer.trainer.trainer")
_notices: list[Callable[[Path, Any], None]] = []


def probe_sync_hooks() -> None:
    require(_trainer, "_readd_fsdp_sync_hooks generate_oom_hook patch_unshard_for_automicrobatching")


def vote(state: State) -> Any:
    """One round of Composer's vote, which raises if a peer is out of memory. Collective."""
    return _trainer.generate_oom_hook(state.device)


def remove_sync_hooks(state: State) -> None:
    """Finds the hooks on the modules, because `composer.checkpoint.load` loses their handles."""
    code = vote(state).func.__code__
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
def on_resumption_file(notice: Callable[[Path, Any], None]) -> Iterator[None]:
    """Shows `notice` each file that `composer.checkpoint.load` unpickles. That loader fires no event."""

    def load(file: IO[bytes]) -> Any:
        loaded = pickle.load(file)
        for each in _notices:
            each(Path(file.name), loaded)
        return loaded

    with ExitStack() as stack:
        with suppress(ImportError):
            loader = importlib.import_module("composer.checkpoint.load")
            stack.enter_context(replaced(loader, "pickle", SimpleNamespace(load=load)))
        _notices.append(notice)
        stack.callback(_notices.remove, notice)
        yield


def optional_in_resumption_files(callbacks: Sequence[Callback]) -> AbstractContextManager[None]:
    """`composer.checkpoint.load` raises KeyError for a callback that its file does not list."""

    def add_missing(_: Path, loaded: Any) -> None:
        if isinstance(loaded, dict) and "callbacks" in loaded:
            missing: dict[str, Any] = {type(callback).__qualname__: {} for callback in callbacks}
            loaded["callbacks"] = list((missing | dict(loaded["callbacks"])).items())

    return on_resumption_file(add_missing)


def optional_in_sharded_random_state(key: str) -> AbstractContextManager[None]:
    """A sharded load reads only the keys that it is given."""

    def load(original: Any, state_dict: Any, storage_reader: Any, **kwargs: Any) -> None:
        saved = storage_reader.read_metadata().state_dict_metadata
        for rank, own in enumerate(state_dict.get("rng") or ()):
            own |= {key: ""} if f"rng.{rank}.{key}" in saved else {}
        original(state_dict=state_dict, storage_reader=storage_reader, **kwargs)

    return wrapped(importlib.import_module("composer.utils.checkpoint"), "dist_cp_load", load)


def optional_in_sharded_metadata(key: str) -> AbstractContextManager[None]:
    """A sharded load reads only the running state's keys, and fails if the checkpoint lacks one."""

    def load(original: Any, state_dict: Any, storage_reader: Any, **kwargs: Any) -> None:
        if (metadata := state_dict.get("state", {}).get("metadata")) is not None:
            metadata.pop(key, None)
            if f"state.metadata.{key}" in storage_reader.read_metadata().state_dict_metadata:
                metadata[key] = ""
        original(state_dict=state_dict, storage_reader=storage_reader, **kwargs)

    return wrapped(importlib.import_module("composer.utils.checkpoint"), "dist_cp_load", load)
