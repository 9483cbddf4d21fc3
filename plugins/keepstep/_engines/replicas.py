"""The trainable values that an engine means to be equal on several ranks."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from keepstep._engines.base import Engine
from keepstep._engines.ddp import DDP
from keepstep._engines.fsdp1 import FSDP1
from keepstep._engines.inspection import own_parameters
from keepstep._engines.zero import Zero
from keepstep._tree import join


class Replica(NamedTuple):
    name: str
    values: Tensor
    shard: tuple[int, ...]  # ranks with the same one hold the same values


def replicas(engine: Engine, names: dict[nn.Module, str]) -> Iterator[Replica]:
    if isinstance(engine, FSDP1):
        for unit in engine.units:
            handle = unit._handle
            if handle and handle.flat_param.requires_grad:
                name = f"the flat parameter of {names.get(unit) or 'the model'}"
                if not handle.uses_sharded_strategy:
                    yield Replica(name, handle.flat_param._local_shard, ())
                elif getattr(unit, "_inter_node_pg", None):
                    yield Replica(name, handle.flat_param._local_shard, (handle.rank,))
        return
    is_whole = isinstance(engine, DDP) or (
        isinstance(engine, Zero) and engine.stage < 3 and engine.engine.mp_world_size == 1
    )
    if isinstance(engine, DDP) and any("local" in repr(hook).lower() for hook in engine.ddp._comm_hooks):
        return  # local SGD lets the ranks drift on purpose
    reduced = (
        {id(parameter) for parameter in engine.ddp._module_parameters} if isinstance(engine, DDP) else None
    )
    for module, prefix in names.items():
        for name, parameter in own_parameters(module):
            if not parameter.requires_grad:
                continue
            if isinstance(parameter, DTensor):
                places = zip(parameter.device_mesh.get_coordinate() or (), parameter.placements, strict=False)
                shard = tuple(place for place, how in places if not how.is_replicate())
                if len(shard) < len(parameter.placements):
                    yield Replica(join(prefix, name), parameter._local_tensor, shard)
            elif (
                is_whole
                and getattr(parameter, "allreduce", True)
                and (reduced is None or id(parameter) in reduced)
            ):
                yield Replica(join(prefix, name), parameter, ())
