"""Makes up logged values for a rank with no batch or no loss, which must still reduce them with its peers."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from keepstep._distributed import Coordinator
from keepstep._step.step import Logged


def with_missing_logs(logged: Sequence[Logged], ranks: Coordinator) -> list[Logged]:
    """Returns the entries that the ranks reduce in the same order on all, after the others. Collective."""
    own = {entry.key: entry for entry in logged if entry.shared is not None}
    by_key: dict[tuple[str, str], list[Logged]] = defaultdict(list)
    for entries in ranks.gather([_picklable(entry) for entry in own.values()]):
        for entry in entries:
            by_key[entry.key].append(entry)
    result = [entry for entry in logged if entry.shared is None]
    for key, peers in by_key.items():
        if key in own:
            result.append(own[key])
        else:
            result.append(peers[0]._replace(value=_neutral_value(peers)))
    return result


def _picklable(entry: Logged) -> Logged:
    value = None
    if isinstance(entry.value, Tensor):
        value = float(entry.value)
    return Logged(entry.key, value, entry.reduction, 0, entry.shared)


def _neutral_value(peers: list[Logged]) -> float | None:
    """Returns a value that leaves the result over the other ranks as it is."""
    values: list[float] = []
    for peer in peers:
        if peer.value is None:
            continue
        if peer.reduction == "sum":
            values.append(0.0)
        else:
            values.append(peer.value)
    if not values:
        return None
    return sum(values) / len(values)
