"""The checkpoint's `keepstep` entry. Whatever is wrong with it costs one warning, and never the resume."""

from typing import Any

from torch import Tensor

from keepstep._report import listing, warn

KEY, _FORMAT = "keepstep", 1


def add(checkpoint: dict[str, Any], **parts: Any) -> None:
    checkpoint[KEY] = {**checkpoint.get(KEY, {}), "version": _FORMAT, **parts}


def read(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The parts of the entry that are whole."""
    if KEY not in checkpoint:
        return {}
    entry = checkpoint[KEY]
    if not (isinstance(entry, dict) and _is_count(entry.get("version")) and entry["version"] == _FORMAT):
        warn("The checkpoint's `keepstep` entry is damaged, or from a newer keepstep. Resuming without it.")
        return {}
    is_whole = {
        "microbatch": _are_sizes(entry.get("microbatch", {})),
        "tables": _are_tables(entry.get("tables", {})),
        "loaders": _are_loader_states(entry.get("loaders", []), own_loader_state(checkpoint)),
        "global_batch_size": _is_count(entry.get("global_batch_size", 0)),
    }
    if damaged := [part for part in is_whole if not is_whole[part]]:
        warn(f"The checkpoint's `keepstep` entry is damaged. Resuming without its {listing(damaged)}.")
    return {part: value for part, value in entry.items() if is_whole.get(part)}


def own_loader_state(checkpoint: dict[str, Any]) -> Any:
    """What Lightning itself keeps of stateful loaders: a list with the state of each."""
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader")


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def _are_sizes(sizes: object) -> bool:
    return isinstance(sizes, dict) and all(size is None or _is_count(size) for size in sizes.values())


def _are_tables(tables: object) -> bool:
    return isinstance(tables, dict) and all(
        isinstance(name, str) and isinstance(table, Tensor) for name, table in tables.items()
    )


def _are_loader_states(ranks: object, like: Any) -> bool:
    def outline(states: object) -> object:
        return isinstance(states, list) and [set(s) if isinstance(s, dict) else type(s) for s in states]

    return isinstance(ranks, list) and all(outline(states) == outline(like) for states in ranks)
