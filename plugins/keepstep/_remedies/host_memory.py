"""How much more the host can hold. The kernel kills a process that takes too much, with no error."""

import math
import mmap
from contextlib import suppress
from pathlib import Path

# This share of the host's memory, up to so many bytes, is left to the loaders and the rest of the job.
_RESERVE = 0.1
_LARGEST_RESERVE = 2**33
_MEMINFO = Path("/proc/meminfo")
# Each version of cgroups has its own names for a group's limit, its use, and the cache that it can drop.
_CONTAINERS = [
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", "inactive_file"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def spare_bytes() -> float:
    """Returns the least that the host and each cgroup allow, or infinity on a system that does not tell."""
    limits = []
    with suppress(OSError):
        kibibytes = _table(_MEMINFO)
        limits.append((1024 * kibibytes["MemTotal:"], 1024 * kibibytes["MemAvailable:"]))
    for root, limit, used, cache in _CONTAINERS:
        for folder in _own_groups(root):
            with suppress(OSError, ValueError, KeyError):  # A group with no limit has "max".
                total = int((folder / limit).read_text())
                held = int((folder / used).read_text()) - _table(folder / "memory.stat")[cache]
                limits.append((total, total - held))
    return min((free - min(_RESERVE * total, _LARGEST_RESERVE) for total, free in limits), default=math.inf)


def own_bytes() -> int:
    """Returns what this process has allocated and touched, or 0 on a system that does not tell."""
    with suppress(OSError):
        _, resident, shared, *_ = Path("/proc/self/statm").read_text().split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    return 0


def _table(path: Path) -> dict[str, int]:
    """Reads a file in which each line begins with a name and a number."""
    table = {}
    for line in path.read_text().splitlines():
        name, value, *_ = line.split()
        table[name] = int(value)
    return table


def _own_groups(root: Path) -> set[Path]:
    """A container sees its group as the root. SLURM puts the limit on a group above that of the process."""
    found = {root}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = root / line.split(":", 2)[2].lstrip("/")
            found.update(each for each in (own, *own.parents) if each.is_relative_to(root))
    return found
