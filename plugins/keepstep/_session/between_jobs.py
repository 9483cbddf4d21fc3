"""What an adapter needs before a session begins, or after it has closed."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from torch import nn

from keepstep._config import winning_requests
from keepstep._guards import LossCycleGuard, entry
from keepstep._guards.loss_cycle_guard import cut_and_tell

# What the guards of each model had learnt when its last session closed, for a later job or a later save.
remembered: WeakKeyDictionary[nn.Module, dict[str, object]] = WeakKeyDictionary()


def remembered_state(model: nn.Module) -> dict[str, object]:
    """Stands for `Session.state_dict` when a trainer saves after its job is over."""
    return entry.write(remembered.get(model, {}))


def cuts_cycles(callbacks: Iterable[object]) -> bool:
    """Tells whether the callbacks ask for a loss that holds its own model to be repaired."""
    return LossCycleGuard.__name__ in winning_requests(callbacks)


def cut_cycles_early(model: nn.Module, callbacks: Iterable[object]) -> None:
    """Trainers walk the model before any hook runs, and a cycle makes that walk recurse for ever."""
    if cuts_cycles(callbacks):
        cut_and_tell(model, set())
