"""Values that describe a collective. They hold no tensor, and mean the same on every rank."""

from typing import Any, NamedTuple

import torch

# Each member of an all-to-all chooses its own sizes, so one member's call does not tell what another's is.
ALL_TO_ALLS = ("alltoall_", "alltoall_base_")


class GroupId(NamedTuple):
    """Names a process group, or one direction between two of its members.

    Sends and receives are matched for each such pair, so a pair is counted like a group of its own.
    """

    name: str
    first_rank: int  # Disjoint groups can have the same name, but not the same first member.
    pair: tuple[int, ...] = ()  # This is the sender's group rank, the receiver's, and the tag.

    def whole(self) -> "GroupId":
        """The process group itself, also if this names a pair in it."""
        return self._replace(pair=())


# The coordinator's votes are counted like the collectives of a group, since a rank can be stuck in one too.
VOTES = GroupId("votes", 0)


class Membership(NamedTuple):
    """This rank's position in one process group."""

    group_rank: int
    size: int


class TensorSpec(NamedTuple):
    """All that it takes to make a tensor of zeros that can take another's place in a collective."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_cpu: bool
    sparse_dims: int


class Collective(NamedTuple):
    """One call of a c10d operator."""

    group_id: GroupId
    number: int  # The collectives of each group are numbered from 1.
    operator: str
    # For each tensor argument this has a TensorSpec, or lists of them that are nested as the operator wants.
    tensors: list[Any]
    options: dict[str, Any]
