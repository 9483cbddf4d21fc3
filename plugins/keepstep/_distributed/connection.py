"""Connects the ranks for the length of a job, and makes them leave it together."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist

from keepstep._distributed.c10d import groups
from keepstep._distributed.c10d.interceptor import Interceptor
from keepstep._distributed.c10d.stores import default_store
from keepstep._distributed.coordinator import Coordinator
from keepstep._distributed.group_coordinator import GroupCoordinator
from keepstep._distributed.log.collective_log import CollectiveLog
from keepstep._distributed.recovery.abort import Phase, Stop
from keepstep._distributed.transport.linking import job_name, link_ranks
from keepstep._distributed.transport.mailbox import Mailbox


@dataclass
class _Connection:
    coordinator: GroupCoordinator
    cleanup: ExitStack
    users: int = 0


# This holds at most one connection, because only one interceptor can be installed in a process.
_open: list[_Connection] = []


class Standby(Protocol):
    """Holds a connection of its own while no job does. Both methods are collective."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...


_standbys: list[Standby] = []


@contextmanager
def standing_by(standby: Standby) -> Iterator[None]:
    _standbys.append(standby)
    try:
        yield
    finally:
        _standbys.remove(standby)


@contextmanager
def _taking_over() -> Iterator[None]:
    """After an error nothing is resumed, since the ranks may not all be there any more."""
    standbys = list(_standbys)
    for standby in standbys:
        standby.pause()
    yield
    for standby in standbys:
        standby.resume()


@contextmanager
def connect(device: torch.device, world: int) -> Iterator[Coordinator]:
    """Collective: all ranks enter the block together. An exception that leaves it on one leaves it on all.

    Sessions that overlap share one coordinator. The last of them to end closes it, and so does any error.
    """
    if world == 1:
        yield Coordinator(device)
        return
    if not _open:
        cleanup = ExitStack()
        cleanup.enter_context(_taking_over())
        coordinator = cleanup.enter_context(_connected(device))
        _open.append(_Connection(coordinator, cleanup))
        cleanup.callback(_open.clear)
    connection = _open[0]
    connection.users += 1
    with ExitStack() as closing:
        closing.push(connection.cleanup)
        yield connection.coordinator
        connection.users -= 1
        if connection.users:
            closing.pop_all()


@contextmanager
def _connected(device: torch.device) -> Iterator[GroupCoordinator]:
    with ExitStack() as cleanup:
        coordinator = set_up(device, cleanup, Stop)
        try:
            yield coordinator
            # No rank may leave while another can still fail.
            coordinator.end_together()
        except BaseException as error:
            replacement = coordinator.stop.error_for(error)
            if replacement is error:
                raise
            raise replacement from replacement.__cause__
        finish(coordinator)


def finish(coordinator: GroupCoordinator) -> None:
    """Collective: the ranks call it once they have met for the last time."""
    coordinator.stop.phase = Phase.FINISHED
    coordinator.mailbox.close()
    # Rank 0 may host the store, so it has to outlast every listener. All ranks have finished, so the loss of
    # one is no longer an error.
    with suppress(RuntimeError):
        coordinator.meet()


def set_up(device: torch.device, cleanup: ExitStack, kind_of_stop: type[Stop]) -> GroupCoordinator:
    """Collective. Closing `cleanup` disconnects this rank alone."""
    store = default_store()
    rank = dist.get_rank()
    world = dist.get_world_size()
    name = job_name(store, rank)

    interceptor = Interceptor(CollectiveLog(rank, world, groups.memberships))
    interceptor.install()
    cleanup.callback(interceptor.uninstall)
    tree = link_ranks(store, name, rank, world)
    cleanup.callback(tree.links.clear)
    mailbox = Mailbox(store, name, rank, world)
    coordinator = GroupCoordinator(device, interceptor, mailbox, tree, kind_of_stop)
    mailbox.open()
    cleanup.callback(mailbox.close)
    cleanup.push(coordinator.cleanup)
    return coordinator
