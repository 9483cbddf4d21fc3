"""Warns of ranks that train on the same samples. It only warns, because a benchmark may mean to."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler, IterableDataset

from keepstep._data.excerpts import Excerpt
from keepstep._distributed import LateVotes
from keepstep._report import fingerprint, rank_ranges, warn
from keepstep._step import NO_BATCH, Host, Runner

_BATCHES, _ROWS, _VALUES = 8, 64, 512  # that are looked at
_RANKS_WITH_ROWS = 8
_CHANCE = 0.01  # the most at which repeats in the dataset itself could explain what the ranks share


class _Seen(NamedTuple):
    batches: int  # a digest of all, or 0 if they were all alike or could not be read
    rows: tuple[tuple[int, ...], ...]  # of each batch
    shuffles: tuple[tuple[tuple[int, int, int], int], ...]  # what each sampler deals out, and its seed


class Samples:
    def __init__(self, host: Host, runner: Runner) -> None:
        self._host, self._rank = host, runner.coordinator.rank
        self._is_compared = runner.topology.averages_with_first and not runner.spec.splits_samples
        self._votes: LateVotes[None] = LateVotes(runner.coordinator)
        self._excerpts: list[Excerpt] = []
        self._batches = 0

    def before_batch(self, batch: Any) -> None:
        if self._batches < _BATCHES and self._is_compared and batch is not NO_BATCH:
            self._excerpts.append(Excerpt(batch, _ROWS, _VALUES))

    def batch_ended(self) -> None:
        self._votes.send()
        self._batches += 1
        if self._batches == _BATCHES:
            self._votes.ask(None, self._seen)
        self._judge(waits=False)

    def loop_ended(self) -> None:
        if 0 < self._batches < _BATCHES:
            self._votes.ask(None, self._seen)
        self._judge(waits=True)

    def _seen(self) -> _Seen | None:
        excerpts, self._excerpts = self._excerpts if all(e.is_whole for e in self._excerpts) else [], []
        digests = [each.digest() for each in excerpts]
        rows = tuple(tuple(each.row_digests()) for each in excerpts if self._rank < _RANKS_WITH_ROWS)
        shuffles = tuple(_shuffles(self._host.train_loaders()))
        return (
            _Seen(fingerprint(digests) * (len(set(digests)) > 1), rows, shuffles)
            if self._is_compared
            else None
        )

    def _judge(self, waits: bool) -> None:
        for _, tally in self._votes.heard(waits):
            if self._rank == 0:
                seen = {rank: each for rank, each in enumerate(tally.of_each_rank()) if each}
                if message := _differing_seeds(seen) or self._same_batches(seen) or _shared_rows(seen):
                    warn(message)

    def _same_batches(self, seen: Mapping[int, _Seen]) -> str:
        digest, count = max(
            Counter(each.batches or rank for rank, each in seen.items()).items(),
            key=lambda i: i[1],
            default=(0, 0),
        )
        if count < 2:
            return ""
        ranks = rank_ranges(rank for rank, each in seen.items() if each.batches == digest).capitalize()
        problem = f"{ranks} have had the same batches so far, so they train on the same samples."
        datasets = [getattr(loader, "dataset", None) for loader in self._host.train_loaders()]
        has_stream = any(isinstance(each, IterableDataset) for each in datasets)
        return problem + " An IterableDataset must be split by rank, as no sampler does it." * has_stream


def _shuffles(loaders: Sequence[Any]) -> Iterator[tuple[tuple[int, int, int], int]]:
    for index, loader in enumerate(loaders):
        samplers = (
            getattr(owner, "sampler", None) for owner in (getattr(loader, "batch_sampler", None), loader)
        )
        sampler = next((each for each in samplers if isinstance(each, DistributedSampler)), None)
        if sampler is not None and sampler.shuffle and sampler.num_replicas > 1:
            yield (index, sampler.num_replicas, sampler.total_size), sampler.seed


def _differing_seeds(seen: Mapping[int, _Seen]) -> str:
    """Among the ranks that must be sharing one dataset, because the sampler deals it to all of them."""
    firsts: dict[object, tuple[int, int]] = {}
    for rank, each in seen.items():
        for dealt, seed in each.shuffles:
            first, expected = firsts.setdefault(dealt, (rank, seed))
            if seed != expected and dealt[1] == len(seen):
                return (
                    f"The DistributedSampler has seed {expected} on rank {first} and seed {seed} on rank "
                    f"{rank}. So in each epoch ranks train on the same samples, and others are left out. "
                    "Give it one seed."
                )
    return ""


def _shared_rows(seen: Mapping[int, _Seen]) -> str:
    """A dataset's own repeats, and a second epoch, would also bring a rank the same sample twice."""
    rows = [[row for batch in each.rows for row in batch] for each in seen.values() if any(each.rows)]
    if len(rows) < 2 or any(len(set(own)) < len(own) for own in rows):
        return ""
    shared = {row for row, ranks in Counter(row for own in rows for row in own).items() if ranks > 1}
    # A sampler fills up its last batches with the first samples, which touches few batches of a rank.
    batches = max(sum(not shared.isdisjoint(batch) for batch in each.rows) for each in seen.values())
    if batches < 3 or (1 - 1 / len(rows)) ** len(shared) > _CHANCE:
        return ""
    return (
        f"Ranks train on the same samples: {len(shared)} of the first {sum(map(len, rows))} went to several."
    )
