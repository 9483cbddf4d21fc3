"""Reads a ZeRO checkpoint as DeepSpeed wrote it, and shows it as whole parameters with their states.

Each rank has written an optimizer file, with its partition of the trained weights and of the optimizer's
states in a few flat tensors. A model file has the rest. Stage 3 writes one for each rank, and the other
stages one for all.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._errors import CheckpointError
from keepstep._guards.elastic_resume import files

# The weights are read like one of the optimizer's states, under this name.
WEIGHTS = "fp32"
# DeepSpeed leaves these keys of a model file out of the state that it returns to the trainer.
_ENGINE_KEYS = ("module", "skipped_steps", "global_steps", "dp_world_size", "mp_world_size", "data_sampler")


class _Piece(NamedTuple):
    """A run of a flattened parameter's values in one rank's file."""

    rank: int
    flat: int  # which of the rank's flat tensors holds it
    start: int
    length: int


class Shards:
    """One checkpoint. It maps files only as they are needed, and never writes. A rank is one that saved."""

    def __init__(self, path: Path, rank: int) -> None:
        self.folder = _latest_folder(path)
        self.is_stage3 = _is_stage3(self.folder)
        self._mapped: dict[Path, dict[str, Any]] = {}
        self._optimizer_states: dict[int, dict[str, Any]] = {}
        # With node-local storage a rank has only its own files.
        has_only_own = self.model_file(rank).exists() and not self.model_file(0).exists()
        self.header = self.model_state(rank if has_only_own else 0)
        self.world = int(self.header["dp_world_size"])
        self.stage = int(self.header["ds_config"].get("zero_optimization", {}).get("stage", 0))
        # These are the shapes of the parameters in the optimizer.
        self.trained: dict[str, torch.Size] = {}
        if self.header["param_shapes"]:
            for shapes in self.header["param_shapes"]:
                self.trained.update(shapes)
        # These had been taken out of the model, and were still in the optimizer.
        self.removed = set(self.trained)
        if self.header["module"]:
            self.removed.difference_update(self.header["module"])

    # The files.

    def model_file(self, rank: int) -> Path:
        if self.is_stage3:
            return self.folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
        return self.folder / "mp_rank_00_model_states.pt"

    def optimizer_file(self, rank: int) -> Path:
        """Its name has a prefix under bf16. If only the other name exists, that one is taken."""
        name = f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        candidates = [self.folder / name, self.folder / f"bf16_{name}"]
        if self.header["ds_config"].get("bf16", {}).get("enabled"):
            candidates.reverse()
        return next((path for path in candidates if path.exists()), candidates[0])

    def files_of(self, ranks: Iterable[int]) -> list[Path]:
        ranks = list(ranks)
        paths = [self.model_file(rank) for rank in ranks]
        if self.trained:
            paths += [self.optimizer_file(rank) for rank in ranks]
        return list(dict.fromkeys(paths))

    def model_state(self, rank: int) -> dict[str, Any]:
        return self._load(self.model_file(rank))

    def optimizer_state(self, rank: int) -> dict[str, Any]:
        """Returns the state of DeepSpeed's optimizer, which has that of the user's inside it."""
        if rank not in self._optimizer_states:
            self._optimizer_states[rank] = self._load(self.optimizer_file(rank))["optimizer_state_dict"]
        return self._optimizer_states[rank]

    def _load(self, path: Path) -> dict[str, Any]:
        if path not in self._mapped:
            # DeepSpeed pickles its own objects into these files, and itself unpickles them in full.
            self._mapped[path] = files.mapped(path, weights_only=False)
        return self._mapped[path]

    def client_state(self, rank: int) -> dict[str, object]:
        """Returns what the trainer saved, for a rank of the new run."""
        saved = self.model_state(rank % self.world)
        return {key: saved[key] for key in saved if key not in _ENGINE_KEYS and "frozen_param" not in key}

    # The parameters.

    @functools.cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """It has every parameter whose values are sharded. The rest lie whole in a model file."""
        trained = {name: shape for name, shape in self.trained.items() if name not in self.removed}
        if self.is_stage3 and self.header["frozen_param_shapes"]:
            return {**self.header["frozen_param_shapes"], **trained}
        return trained

    def read(self, name: str, state: str, start: int, stop: int) -> Tensor:
        """Returns a range of a flattened parameter's weights, or of one of its optimizer states."""
        wanted = []
        offset = 0
        for run in self._runs(name, state):
            wanted.append(run.detach()[max(start - offset, 0) : max(stop - offset, 0)])
            offset += len(run)
        if offset < stop:
            raise CheckpointError(f"{self.folder} holds only {offset} of the {stop} values of {name}.")
        return torch.cat(wanted)

    def _runs(self, name: str, state: str) -> list[Tensor]:
        """Returns views of the files, which end to end make the flattened parameter and some padding."""
        if name not in self.trained:
            ranks = range(self.world)
            return [self.model_state(rank)["frozen_param_fragments"][name].flatten() for rank in ranks]
        return [
            self._flat(piece.rank, piece.flat, state).narrow(0, piece.start, piece.length)
            for piece in self._pieces[name]
        ]

    @functools.cached_property
    def _pieces(self) -> dict[str, list[_Piece]]:
        """They are computed, as the saved `param_slice_mappings` are wrong under `round_robin_gradients`."""
        pieces: dict[str, list[_Piece]] = {}
        for flat, shapes in enumerate(self.header["param_shapes"]):
            sizes = {name: math.prod(shape) for name, shape in shapes.items()}
            if self.is_stage3:
                pieces.update(self._pieces_of_stage3(flat, sizes))
            else:
                pieces.update(self._pieces_of_stages_1_and_2(flat, sizes))
        return pieces

    def _pieces_of_stage3(self, flat: int, sizes: Mapping[str, int]) -> dict[str, list[_Piece]]:
        """Each rank has an equal, padded share of each parameter."""
        pieces = {}
        start = 0
        for name, size in sizes.items():
            length = (size + self.world - 1) // self.world
            pieces[name] = [_Piece(rank, flat, start, length) for rank in range(self.world)]
            start += length
        return pieces

    def _pieces_of_stages_1_and_2(self, flat: int, sizes: Mapping[str, int]) -> dict[str, list[_Piece]]:
        """Whole parameters lie end to end, and each rank has one range of them all."""
        paddings = self.optimizer_state(0).get("param_alignment_paddings")
        lengths = [len(self._flat(rank, flat, WEIGHTS)) for rank in range(self.world)]
        ranges = list(pairwise(accumulate(lengths, initial=0)))
        pieces: dict[str, list[_Piece]] = {}
        start = 0
        for index, (name, size) in enumerate(sizes.items()):
            stop = start + size
            pieces[name] = [
                _Piece(rank, flat, max(start - low, 0), min(stop, high) - max(start, low))
                for rank, (low, high) in enumerate(ranges)
                if start < high and low < stop
            ]
            if not pieces[name]:  # Even an empty parameter must tell which flat tensor it belongs to.
                pieces[name] = [_Piece(0, flat, 0, 0)]
            start = stop
            if paddings:
                start += paddings[flat][index]
        return pieces

    def _flat(self, rank: int, flat: int, state: str) -> Tensor:
        if state != WEIGHTS:
            found: Tensor = self._users_optimizer(rank)["state"][flat][state]
        elif self.is_stage3:
            found = self.optimizer_state(rank)["fp32_flat_groups"][flat]
        else:
            found = self.optimizer_state(rank)["single_partition_of_fp32_groups"][flat]
        return found.view(-1)

    # The optimizer.

    def _users_optimizer(self, rank: int) -> dict[str, Any]:
        """Returns the `state_dict` of the torch optimizer, whose parameters are the flat tensors."""
        key = "optimizer_state_dict" if self.is_stage3 else "base_optimizer_state"
        saved = self.optimizer_state(rank)[key]
        if not isinstance(saved, dict):
            raise CheckpointError(f"{self.folder} has DeepSpeed's deprecated elastic_checkpoint format.")
        return saved

    def states(self, name: str) -> tuple[list[str], dict[str, object]]:
        """Returns the keys of a parameter's states that have a value for each weight, and the rest."""
        flat = self._pieces[name][0].flat
        elementwise = []
        shared = {}
        for key, value in self._users_optimizer(0)["state"].get(flat, {}).items():
            if key == "step" or not isinstance(value, Tensor) or value.ndim == 0:
                shared[key] = value
            elif value.is_floating_point() and value.numel() >= len(self._flat(0, flat, WEIGHTS)):
                elementwise.append(key)
            else:
                problem = "is not one float for each weight: it cannot be resharded"
                raise CheckpointError(f"The optimizer's {key!r} {problem}.")
        return elementwise, shared

    def group_of(self, name: str) -> dict[str, object]:
        """Returns a parameter's saved group. It is the same object for all parameters of that group."""
        flat = self._pieces[name][0].flat
        groups: list[dict[str, Any]] = self._users_optimizer(0)["param_groups"]
        return next(group for group in groups if flat in group["params"])

    def loss_scale(self) -> dict[str, object]:
        """Returns the attributes of DeepSpeed's optimizer that make up its loss scaling."""
        saved = self.optimizer_state(0)
        return {name: saved[name] for name in ("loss_scaler", "dynamic_loss_scale", "overflow")}


def _latest_folder(path: Path) -> Path:
    """DeepSpeed names it in the file `latest`. Without that file, Lightning's name for it is assumed."""
    if (path / "latest").is_file():
        return path / (path / "latest").read_text().strip()
    return path / "checkpoint"


def _is_stage3(folder: Path) -> bool:
    """In a folder that has been saved to at more than one stage, the newer files count."""
    of_stage3 = folder / "zero_pp_rank_0_mp_rank_00_model_states.pt"
    of_others = folder / "mp_rank_00_model_states.pt"
    if of_stage3.exists() and of_others.exists():
        return of_stage3.stat().st_mtime >= of_others.stat().st_mtime
    return any(folder.glob("zero_pp_rank_*_model_states.pt"))
