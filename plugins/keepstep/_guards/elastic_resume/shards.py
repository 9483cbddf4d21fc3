"""A ZeRO checkpoint as DeepSpeed wrote it, seen as whole parameters with their optimizer states."""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keepstep._errors import CheckpointError
from keepstep._guards.elastic_resume import files

WEIGHTS = "fp32"  # the name of the weights among a parameter's states
_ENGINE_KEYS = ("module", "skipped_steps", "global_steps", "dp_world_size", "mp_world_size", "data_sampler")


class _Piece(NamedTuple):
    rank: int
    flat: int  # which of the rank's flat tensors
    start: int
    length: int


class Shards:
    """Opens files only as they are needed, and never writes."""

    def __init__(self, path: Path, rank: int) -> None:
        tag = (path / "latest").read_text().strip() if (path / "latest").is_file() else "checkpoint"
        self.folder = path / tag
        has_stage3 = any(self.folder.glob("zero_pp_rank_*_model_states.pt"))
        # In a folder that was saved to at more than one stage, the newer files count.
        whole, first = (self.folder / f"{p}mp_rank_00_model_states.pt" for p in ("", "zero_pp_rank_0_"))
        is_outdated = whole.exists() and first.exists() and whole.stat().st_mtime > first.stat().st_mtime
        self.is_stage3 = has_stage3 and not is_outdated
        # DeepSpeed pickles its own objects into these files, and itself unpickles them in full.
        load = functools.partial(files.mapped, weights_only=False)
        self.model_state = functools.cache(lambda rank: load(self.model_file(rank)))
        self.optimizer_state = functools.cache(lambda r: load(self.optimizer_file(r))["optimizer_state_dict"])
        # With node-local storage a rank has only its own files.
        has_only_own = self.model_file(rank).exists() and not self.model_file(0).exists()
        self.header = self.model_state(rank if has_only_own else 0)
        self.world = int(self.header["dp_world_size"])
        self.stage = int(self.header["ds_config"].get("zero_optimization", {}).get("stage", 0))
        self.trained = {n: shape for group in self.header["param_shapes"] or () for n, shape in group.items()}
        self.removed = set(self.trained) - set(self.header["module"] or ())  # but still in the optimizer

    def model_file(self, rank: int) -> Path:
        prefix = f"zero_pp_rank_{rank}_" if self.is_stage3 else ""
        return self.folder / f"{prefix}mp_rank_00_model_states.pt"

    def optimizer_file(self, rank: int) -> Path:
        plain = self.folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        bf16 = plain.with_name(f"bf16_{plain.name}")
        is_bf16 = self.header["ds_config"].get("bf16", {}).get("enabled")
        expected, other = (bf16, plain) if is_bf16 else (plain, bf16)
        return other if other.exists() and not expected.exists() else expected

    def files_of(self, ranks: Sequence[int]) -> list[Path]:
        optimizers = [self.optimizer_file(rank) for rank in ranks if self.trained]
        return list(dict.fromkeys([*map(self.model_file, ranks), *optimizers]))

    def client_state(self, rank: int) -> dict[str, Any]:
        """What the trainer saved."""
        state = self.model_state(rank % self.world).items()
        return {key: value for key, value in state if key not in _ENGINE_KEYS and "frozen_param" not in key}

    @functools.cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Of every parameter whose values are sharded. The rest lie whole in a model file."""
        frozen = (self.header["frozen_param_shapes"] or {}) if self.is_stage3 else {}
        return {**frozen, **{name: shape for name, shape in self.trained.items() if name not in self.removed}}

    def read(self, name: str, state: str, start: int, stop: int) -> Tensor:
        """A range of a flattened parameter's weights, or of one of its optimizer states."""
        if name in self.trained:
            pieces = [self._flat(p.rank, p.flat, state).narrow(0, *p[2:]) for p in self._pieces[name]]
        else:
            pieces = [
                self.model_state(r)["frozen_param_fragments"][name].flatten() for r in range(self.world)
            ]
        wanted, offset = [], 0
        for piece in pieces:
            wanted.append(piece.detach()[max(start - offset, 0) : max(stop - offset, 0)])
            offset += len(piece)
        if offset < stop:
            raise CheckpointError(f"{self.folder} holds only {offset} of the {stop} values of {name}.")
        return torch.cat(wanted)

    @functools.cached_property
    def _pieces(self) -> dict[str, list[_Piece]]:
        """Not from the saved `param_slice_mappings`, which are wrong under `round_robin_gradients`."""
        pieces: dict[str, list[_Piece]] = {}
        for flat, shapes in enumerate(self.header["param_shapes"]):
            sizes, start = [math.prod(shape) for shape in shapes.values()], 0
            if self.is_stage3:  # each rank has an equal, padded share of each parameter
                for name, size in zip(shapes, sizes, strict=True):
                    length = -(-size // self.world)
                    pieces[name] = [_Piece(rank, flat, start, length) for rank in range(self.world)]
                    start += length
                continue
            gaps = self.optimizer_state(0).get("param_alignment_paddings")
            ends = [0, *accumulate(len(self._flat(rank, flat, WEIGHTS)) for rank in range(self.world))]
            for index, (name, size) in enumerate(zip(shapes, sizes, strict=True)):
                pieces[name] = [
                    _Piece(rank, flat, max(start - low, 0), min(start + size, high) - max(start, low))
                    for rank, (low, high) in enumerate(pairwise(ends))
                    if start < high and low < start + size
                ] or [_Piece(0, flat, 0, 0)]
                start += size + (gaps[flat][index] if gaps else 0)
        return pieces

    def _flat(self, rank: int, flat: int, state: str) -> Tensor:
        weights = "fp32_flat_groups" if self.is_stage3 else "single_partition_of_fp32_groups"
        flats = self.optimizer_state(rank)[weights]
        found: Tensor = flats[flat] if state == WEIGHTS else self._inner(rank)["state"][flat][state]
        return found.view(-1)

    def _inner(self, rank: int) -> dict[str, Any]:
        key = "optimizer_state_dict" if self.is_stage3 else "base_optimizer_state"
        inner = self.optimizer_state(rank)[key]
        if not isinstance(inner, dict):
            raise CheckpointError(f"{self.folder} has DeepSpeed's deprecated elastic_checkpoint format.")
        return inner

    def states(self, name: str) -> tuple[list[str], dict[str, Any]]:
        """A parameter's states that have a value for each element, and those that are one for all."""
        flat = self._pieces[name][0].flat
        saved = self._inner(0)["state"].get(flat, {})
        elementwise = [k for k, v in saved.items() if isinstance(v, Tensor) and v.ndim and k != "step"]
        for key in elementwise:
            if saved[key].numel() < len(self._flat(0, flat, WEIGHTS)) or not saved[key].is_floating_point():
                problem = "is not one float for each weight: it cannot be resharded"
                raise CheckpointError(f"The optimizer's {key!r} {problem}.")
        return elementwise, {key: value for key, value in saved.items() if key not in elementwise}

    def group_of(self, name: str) -> dict[str, Any]:
        flat = self._pieces[name][0].flat
        groups: list[dict[str, Any]] = self._inner(0)["param_groups"]
        return next(group for group in groups if flat in group["params"])

    def loss_scale(self) -> dict[str, Any]:
        return {k: self.optimizer_state(0)[k] for k in ("loss_scaler", "dynamic_loss_scale", "overflow")}
