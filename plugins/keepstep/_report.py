"""Words and sends the messages to the user. Repairs go to the `keepstep` logger, and risks to `warnings`."""

import difflib
import hashlib
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence

from keepstep._under_run import is_under_run

logger = logging.getLogger("keepstep")

_AS_TOML = {"True": "true", "None": "false"}


def say(message: str) -> None:
    """Tells what a guard has changed. Rank 0 logs it as a warning, which shows with no set-up of logging."""
    if _is_rank_zero():
        logger.warning("keepstep: %s", message)
    else:
        logger.debug("keepstep: %s", message)


def say_on(guards: str) -> None:
    """Logs a job's one line, which shows the user that keepstep has reached it."""
    if _is_rank_zero():
        logger.getChild("on").warning("keepstep is on, with %s.", guards)


def _is_rank_zero() -> bool:
    # `keepstep run` uses this module to check its settings, and must not pay for importing torch.
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return bool(dist.get_rank() == 0)
    # Some guards speak before the trainer has made the process group.
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"


def warn(message: str) -> None:
    """Tells of something that the user should look at, on every rank that sees it."""
    warnings.warn(f"keepstep: {message}", stacklevel=2)


def listing(names: Sequence[str], limit: int = 8) -> str:
    """Returns text such as "a, b and 3 more"."""
    shown = ", ".join(names[:limit])
    if len(names) > limit:
        return f"{shown} and {len(names) - limit} more"
    return shown


def in_units(size: float) -> str:
    """Returns a number of bytes as text, such as "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB"


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the known names which are nearest to `wrong`."""
    names = list(known)
    # The commonest mistake is to leave out the outer modules of a path.
    near = [name for name in names if name.endswith(f".{wrong}")]
    if not near:
        near = difflib.get_close_matches(wrong, names, cutoff=0.5)
    if not near:
        return f"Known: {listing(names)}."
    quoted = [repr(name) for name in near]
    return f"Did you mean {listing(quoted, 3)}?"


def with_argument(guard_option: str, argument: str, value: str) -> str:
    """Returns the code that gives a guard an argument, so that advice can be pasted as it is printed."""
    code = f'KeepStep({guard_option}={{"{argument}": {value}}})'
    if is_under_run() and value in _AS_TOML:
        return f"{code} (for keepstep run --config: `{guard_option}.{argument} = {_AS_TOML[value]}`)"
    return code


def rank_ranges(ranks: Iterable[int]) -> str:
    """Returns text such as "rank 3" or "ranks 0, 4-7"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    spans = listing([_span(run) for run in runs])
    if len(ordered) > 1:
        return f"ranks {spans}"
    return f"rank {spans}"


def _span(run: Sequence[int]) -> str:
    if len(run) == 1:
        return str(run[0])
    return f"{run[0]}-{run[-1]}"


def rank_table(doing: Mapping[int, str]) -> str:
    """Returns a table with one line for each group of ranks that have the same text."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(doing):
        groups.setdefault(doing[rank], []).append(rank)
    labels = {text: rank_ranges(ranks) for text, ranks in groups.items()}
    width = max(12, *(len(label) + 3 for label in labels.values()))
    return "\n".join(f"  {label:{width}}{text}".rstrip() for text, label in labels.items())


def fingerprint(value: object) -> int:
    """Returns a positive hash of a value's `repr`. Unlike `hash`, it is the same in every process."""
    digest = hashlib.blake2b(repr(value).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "big") + 1
