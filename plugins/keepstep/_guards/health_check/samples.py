"""Warns of ranks that train on the same samples. It only warns, because a benchmark may mean to.

Each rank hashes an excerpt of its first batches. The hashes go along with one vote, and rank 0 compares them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.utils.data import DistributedSampler, IterableDataset

from keepstep._data.excerpts import Excerpt
from keepstep._distributed import LateVotes
from keepstep._report import fingerprint, rank_ranges, warn
from keepstep._step import NO_BATCH, Host, Runner

# So many batches are looked at, so many rows of each, and so many values of each row.
_BATCHES = 8
_ROWS = 64
_VALUES = 512
# Only the first ranks send a hash of each row, so that the vote stays small in a large job.
_RANKS_WITH_ROWS = 8
# There is no warning if the chance is higher than this that repeats in the dataset explain the shared rows.
_CHANCE = 0.01


class _Shuffle(NamedTuple):
    """A DistributedSampler that shuffles. Those that agree in all but the seed deal out the same dataset."""

    loader_index: int
    replicas: int
    total_size: int
    seed: int


class _Seen(NamedTuple):
    """What one rank has trained on so far."""

    # It is None if the batches could not be read, or were all alike, as synthetic ones are.
    digest: int | None
    rows_by_batch: tuple[tuple[int, ...], ...]
    shuffles: tuple[_Shuffle, ...]


class Samples:
    """Looks at the first batches of one training loop. All ranks make the same calls."""

    def __init__(self, host: Host, runner: Runner) -> None:
        self._host = host
        self._rank = runner.coordinator.rank
        # Under tensor or context parallelism, some ranks get the same batch on purpose.
        self._is_compared = runner.topology.averages_with_first and not runner.spec.splits_samples
        self._votes: LateVotes[None] = LateVotes(runner.coordinator)
        self._excerpts: list[Excerpt] = []
        self._batches = 0

    def before_batch(self, batch: object) -> None:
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
        excerpts = self._excerpts
        self._excerpts = []
        if not self._is_compared:
            return None
        # Batches may differ in just the part that could not be read.
        if not all(excerpt.is_whole for excerpt in excerpts):
            excerpts = []

        digests = [excerpt.digest() for excerpt in excerpts]
        digest = None
        if len(set(digests)) > 1:
            digest = fingerprint(digests)
        rows: tuple[tuple[int, ...], ...] = ()
        if self._rank < _RANKS_WITH_ROWS:
            rows = tuple(tuple(excerpt.row_digests()) for excerpt in excerpts)
        return _Seen(digest, rows, _shuffles(self._host.train_loaders()))

    def _judge(self, waits: bool) -> None:
        for _, answers in self._votes.heard(waits):
            if self._rank != 0:
                continue
            seen = {rank: each for rank, each in enumerate(answers.of_each_rank()) if each is not None}
            # Only the first that finds something speaks, so the one with the best advice comes first.
            for check in (_differing_seeds, self._same_batches, _shared_rows):
                message = check(seen)
                if message is not None:
                    warn(message)
                    break

    def _same_batches(self, seen: Mapping[int, _Seen]) -> str | None:
        ranks_by_digest: dict[int, list[int]] = {}
        for rank, each in seen.items():
            if each.digest is not None:
                ranks_by_digest.setdefault(each.digest, []).append(rank)
        ranks = max(ranks_by_digest.values(), key=len, default=[])
        if len(ranks) < 2:
            return None
        subject = rank_ranges(ranks).capitalize()
        message = f"{subject} have had the same batches so far, so they train on the same samples."
        datasets = [getattr(loader, "dataset", None) for loader in self._host.train_loaders()]
        if any(isinstance(dataset, IterableDataset) for dataset in datasets):
            message += " An IterableDataset must be split by rank, as no sampler does it."
        return message


def _shuffles(loaders: Sequence[object]) -> tuple[_Shuffle, ...]:
    shuffles = []
    for index, loader in enumerate(loaders):
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if not isinstance(sampler, DistributedSampler):
            sampler = getattr(loader, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.shuffle and sampler.num_replicas > 1:
            shuffles.append(_Shuffle(index, sampler.num_replicas, sampler.total_size, sampler.seed))
    return tuple(shuffles)


def _differing_seeds(seen: Mapping[int, _Seen]) -> str | None:
    """Compares the samplers that deal to all the ranks, since only those must be sharing one dataset."""
    firsts: dict[tuple[int, int], tuple[int, int]] = {}
    for rank, each in seen.items():
        for shuffle in each.shuffles:
            if shuffle.replicas != len(seen):
                continue
            dataset = (shuffle.loader_index, shuffle.total_size)
            first_rank, first_seed = firsts.setdefault(dataset, (rank, shuffle.seed))
            if shuffle.seed != first_seed:
                return (
                    f"The DistributedSampler has seed {first_seed} on rank {first_rank} and seed "
                    f"{shuffle.seed} on rank {rank}. So in each epoch ranks train on the same samples, and "
                    "others are left out. Give it one seed."
                )
    return None


def _shared_rows(seen: Mapping[int, _Seen]) -> str | None:
    """Finds ranks that draw from the same samples in different orders."""
    rows_by_rank = []
    for each in seen.values():
        rows = [row for batch in each.rows_by_batch for row in batch]
        # The dataset has repeats of its own, or a second epoch has begun, so a shared row proves nothing.
        if len(set(rows)) < len(rows):
            return None
        if rows:
            rows_by_rank.append(rows)
    if len(rows_by_rank) < 2:
        return None

    counts = Counter(row for rows in rows_by_rank for row in rows)
    shared = {row for row, ranks in counts.items() if ranks > 1}
    # A sampler fills up its last batches with the first samples, which touches few batches of a rank.
    touched = max(sum(not shared.isdisjoint(batch) for batch in each.rows_by_batch) for each in seen.values())
    if touched < 3:
        return None
    # If these were repeats in the dataset, this is the chance that none has come twice to the same rank.
    if (1 - 1 / len(rows_by_rank)) ** len(shared) > _CHANCE:
        return None
    return f"Ranks train on the same samples: {len(shared)} of the first {counts.total()} went to several."
