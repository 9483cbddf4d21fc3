"""Messages to the user: repairs go to the `keepstep` logger, risks to `warnings`."""

import difflib
import hashlib
import itertools
import logging
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch.distributed as dist

logger = logging.getLogger("keepstep")


def say(message: str) -> None:
    """Tells what a guard changed. At WARNING on rank 0, so that it shows with no logging set-up."""
    has_group = dist.is_available() and dist.is_initialized()
    rank = dist.get_rank() if has_group else os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
    logger.log(logging.WARNING if str(rank) == "0" else logging.DEBUG, "keepstep: %s", message)


def warn(message: str) -> None:
    """Tells of something that the user should look at, on every rank that sees it."""
    warnings.warn(f"keepstep: {message}", stacklevel=2)


def listing(names: Sequence[str], limit: int = 8) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def in_units(size: float) -> str:
    """Of a number of bytes, such as "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB"


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the names nearest to `wrong`."""
    names = list(known)
    nested = [name for name in names if name.endswith(f".{wrong}")]
    near = nested or difflib.get_close_matches(wrong, names, cutoff=0.5)
    return f"Did you mean {listing([repr(n) for n in near], 3)}?" if near else f"Known: {listing(names)}."


def with_argument(guard_option: str, argument: str, value: str) -> str:
    """Code that gives a guard an argument, for advice that runs as it is printed."""
    return f'KeepStep({guard_option}={{"{argument}": {value}}})'


def rank_ranges(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0, 4-7"."""
    ordered = sorted(ranks)
    groups = itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in groups]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return f"rank{'s' * (len(ordered) > 1)} {listing(spans)}"


def rank_table(doing: Mapping[int, str]) -> str:
    """One line for each group of ranks that are doing the same."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(doing):
        groups.setdefault(doing[rank], []).append(rank)
    width = max(12, *(len(rank_ranges(ranks)) + 3 for ranks in groups.values()))
    return "\n".join(f"  {rank_ranges(ranks):{width}}{text}".rstrip() for text, ranks in groups.items())


def fingerprint(value: object) -> int:
    """Positive, and the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "big") + 1
