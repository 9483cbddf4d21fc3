"""The step protocol alone: random collectives on random groups, with delays and failures."""

import random
import time

import pytest
import torch
import torch.distributed as dist

import keepstep
from keepstep._distributed import connect
from support import engines, ranks

CPU = torch.device("cpu")


def issue(kind, group, members, seed, rank):
    """Runs one collective whose sizes depend on the seed, and checks its result."""
    place = members.index(rank)
    size = len(members)
    n = 1 + seed % 4
    root = members[seed % size]
    mine = torch.full((n,), float(rank + 1))
    each = [torch.full((n,), float(member + 1)) for member in members]
    empty = [torch.zeros(n) for _ in members]
    if kind in ("all_reduce", "async"):
        work = dist.all_reduce(mine, group=group, async_op=True)
        if kind == "async":
            return lambda: work.wait() and torch.equal(mine, sum(each))
        work.wait()
        found = mine
        expected = sum(each)
    elif kind == "broadcast":
        dist.broadcast(mine, root, group)
        found = mine
        expected = each[members.index(root)]
    elif kind == "all_gather":
        dist.all_gather(empty, mine, group)
        found = torch.cat(empty)
        expected = torch.cat(each)
    elif kind == "reduce_scatter":
        dist.reduce_scatter_tensor(empty[0], mine.repeat(size), group=group)
        found = empty[0]
        expected = sum(each)
    elif kind == "gather":
        dist.gather(mine, empty if rank == root else None, root, group)
        found, expected = (torch.cat(empty), torch.cat(each)) if rank == root else (mine, mine)
    elif kind == "scatter":
        dist.scatter(empty[0], each if rank == root else None, root, group)
        found = empty[0]
        expected = mine
    elif kind == "all_to_all":
        rows = [[(seed + 2 * a + b) % 3 if seed % 2 else 2 for b in range(size)] for a in range(size)]
        sent = rows[place]
        received = [row[place] for row in rows]
        found = torch.zeros(sum(received), 2)
        splits = (received, sent) if seed % 2 else (None, None)
        dist.all_to_all_single(found, torch.full((sum(sent), 2), rank + 1.0), *splits, group=group)
        expected = torch.cat([torch.full((r, 2), m + 1.0) for r, m in zip(received, members, strict=True)])
    elif kind == "send":
        receiver = members[(seed + 1) % size]
        if rank == root:
            dist.send(mine, receiver, group)
        elif rank == receiver:
            dist.recv(mine, root, group)
        found = mine
        expected = each[members.index(root)] if rank == receiver else mine
    else:
        dist.barrier(group)
        found = expected = mine
    return lambda: torch.equal(found, expected)


KINDS = "all_reduce async broadcast all_gather reduce_scatter gather scatter all_to_all send barrier".split()  # noqa: SIM905


@pytest.mark.parametrize(("world", "votes"), [(2, False), (2, True), (3, False), (4, False)])
@pytest.mark.in_ci(world=[2, 3])
def test_after_any_failure_all_ranks_agree_and_every_group_still_works(world, votes):
    def case():
        engines.join()
        rank = ranks.rank()
        everyone = list(range(world))
        subsets = [everyone, everyone] + ([] if votes else [[0, 1], everyone[-2:]])
        groups = [dist.new_group(members) for members in subsets]
        failures = 0
        with connect(CPU, world) as coordinator:
            coordinator.votes_before_collectives = votes
            for seed in range(60):
                shared = random.Random(seed)
                kinds = KINDS[:-2] if votes else KINDS
                program = [
                    (shared.choice(kinds), shared.randrange(len(groups)), shared.randrange(99))
                    for _ in range(8)
                ]
                faults = {shared.randrange(world): shared.randrange(9) for _ in range(shared.randrange(3))}
                delays = random.Random(seed * 10 + rank)
                checks = []

                def body(program=program, faults=faults, delays=delays, checks=checks):
                    checks.clear()
                    for index, (kind, which, detail) in enumerate([*program, (None, 0, 0)]):
                        time.sleep(delays.choice([0, 0, 0, 0.003]))
                        if faults.get(rank) == index:
                            raise torch.OutOfMemoryError("injected")
                        if kind and rank in subsets[which]:
                            checks.append(issue(kind, groups[which], subsets[which], detail, rank))

                failure = coordinator.attempt(body)
                assert (failure is not None) == bool(faults)
                if failure:
                    assert failure.fatal is None, failure
                    failures += 1
                    faults.clear()
                    assert coordinator.attempt(body) is None
                assert all(check() for check in checks), seed
            # A dummy must hash like the collective that it stands for.
            assert sum(coordinator.gather(coordinator.log.checksum())) == 0
            return failures

    assert min(ranks.run(case, world)) > 20


class Custom(Exception):
    def __init__(self, code, text):
        super().__init__(text)
        self.code = code


@pytest.mark.parametrize("inside_attempt", [True, False])
@pytest.mark.parametrize("peer_is", ["blocked", "behind"])
def test_one_ranks_error_is_raised_on_all_with_its_type_message_and_rank(inside_attempt, peer_is):
    def body(coordinator):
        time.sleep(0.3 * ((ranks.rank() == 1) == (peer_is == "blocked")))
        if ranks.rank() == 1:
            raise KeyError("no such field")
        if peer_is == "behind" and not inside_attempt:
            coordinator.mailbox.wait(lambda: coordinator.stop.cause, ranks.DEADLINE)
        dist.all_reduce(torch.ones(1))

    def case():
        engines.join()
        expected = pytest.raises(KeyError, match="rank 1 raised KeyError: 'no such field'")
        with expected as caught, connect(CPU, 3) as coordinator:
            raise (
                coordinator.attempt(lambda: body(coordinator)).fatal if inside_attempt else body(coordinator)
            )
        if inside_attempt or peer_is == "behind":
            dist.barrier()  # the group has survived
        return isinstance(caught.value, keepstep.RankFailedError)

    assert ranks.run(case, 3) == [True] * 3


def test_an_error_on_all_ranks_keeps_its_attributes_and_the_group():
    def case():
        engines.join()
        with pytest.raises(Custom) as caught, connect(CPU, 2):
            raise Custom(ranks.rank(), "text")
        dist.barrier()
        return caught.value.code

    assert ranks.run(case) == [0, 1]


def test_a_dummy_has_the_reduction_that_its_peer_asked_for():
    def case():
        engines.join()
        values = torch.full((1024,), 3.0)
        issued = dist.distributed_c10d._get_default_store()

        def body():
            if ranks.rank() == 1:
                issued.wait(["issued"])
                raise torch.OutOfMemoryError("injected")
            work = dist.all_reduce(values, dist.ReduceOp.PRODUCT, async_op=True)
            issued.set("issued", "")
            work.wait()

        with connect(CPU, 2) as coordinator:
            assert coordinator.attempt(dist.barrier) is None
            assert coordinator.attempt(body)
        return values

    assert not ranks.run(case)[0].any()  # had rank 1 summed its share, threes would be left
