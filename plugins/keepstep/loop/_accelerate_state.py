"""Keeps the loop's state in the folders of `accelerator.save_state`.

Each rank has a file of its own, as it has for accelerate's random state, because under DDP many scripts save
on one rank alone. `register_for_checkpointing` would not do: accelerate refuses a folder whose count of such
objects differs from the script's.
"""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from keepstep._patching import wrapped
from keepstep._session import warn
from keepstep.loop._loads import Loads, when_imported
from keepstep.loop._state import LoopState

_FIELDS = {"batches": int, "ranks": int, "entry": str, "bookmark": str | None, "saved_with": str}

_loads: Loads[Path] = Loads()


def watch_loads() -> None:
    when_imported("accelerate.accelerator", _wrap_load_state)


def _wrap_load_state(module: ModuleType) -> None:
    original = module.Accelerator.load_state

    @functools.wraps(original)
    def load_state(accelerator: Any, *args: object, **kwargs: object) -> object:
        folders: list[str] = []
        # With automatic naming, only the hook learns the folder.
        with accelerator.register_load_state_pre_hook(lambda _, folder: folders.append(folder)):
            result = original(accelerator, *args, **kwargs)
        if folders:
            _loads.note(accelerator, Path(folders[-1]).absolute())
        return result

    module.Accelerator.load_state = load_state


class AcceleratorFiles:
    def __init__(self, accelerator: Any, state: LoopState) -> None:
        self._accelerator = accelerator
        self._state = state
        self._name = f"{_loads.name_for_next_block(accelerator)}_rank{accelerator.process_index}.pt"

    @contextmanager
    def following(self) -> Iterator[None]:
        """Takes up a checkpoint that is already loaded, too. Collective."""
        with (
            _loads.block(self._accelerator, self._load),
            wrapped(self._accelerator, "save_state", self._save),
        ):
            yield

    def _save(self, save_state: Callable[..., Path], /, *args: object, **kwargs: object) -> Path:
        accelerator = self._accelerator
        # Only there is it certain that all ranks have made the call.
        if accelerator.num_processes == 1 or accelerator.distributed_type in ("FSDP", "DEEPSPEED"):
            self._state.settle()
        own = self._state.save_own()
        folder = save_state(*args, **kwargs)
        path = Path(folder, self._name)
        # The file is renamed into place, so that a job which is killed leaves no half of it.
        unfinished = path.with_suffix(".partial")
        torch.save(own | {"saved_with": self._digest_in(path.parent)}, unfinished)
        os.replace(unfinished, path)
        return folder

    def _load(self, folder: Path) -> None:
        is_resume = self._state.note_load()
        if is_resume:
            self._state.load_own(self._read(folder))

    def _read(self, folder: Path) -> dict[str, Any] | None:
        """A missing or damaged file must not cost the user the weights, so it counts as none."""
        path = folder / self._name
        if not path.exists():
            return None
        try:
            own = dict(torch.load(path, map_location="cpu", weights_only=True))
        except Exception:
            own = {}
        if not all(name in own and isinstance(own[name], kind) for name, kind in _FIELDS.items()):
            warn(f"{path} is damaged. Resuming without it.")
            return None
        if own["saved_with"] != self._digest_in(folder):
            warn(f"{path} is left from an earlier checkpoint in that folder. Resuming without it.")
            return None
        return own

    def _digest_in(self, folder: Path) -> str:
        """It changes if a later save without keepstep overwrites this rank's random state in the folder."""
        path = folder / f"random_states_{self._accelerator.process_index}.pkl"
        if not path.exists():
            return ""
        return hashlib.sha256(path.read_bytes()).hexdigest()
