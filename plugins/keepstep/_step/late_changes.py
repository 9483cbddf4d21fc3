"""What a step changes after its backward, where no probe goes. It is taken to steer the next pass."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from keepstep._step.attributes import WITH_FLAGS, Attributes, Key
from keepstep._step.saved_state import StateSaver
from keepstep._step.side_effects import KEPT_ITEMS, Collections
from keepstep._tensors import version


@contextmanager
def noting_late_changes(saver: StateSaver) -> Iterator[None]:
    """From then on a retry undoes them, and no batch is split. It reads no tensor's values."""
    attributes, versions = Attributes(saver.keepers, copies=False), _versions(saver)
    collections = Collections(saver.keepers, largest=KEPT_ITEMS)
    try:
        yield
    finally:
        written = [key for key, now in _versions(saver).items() if versions.get(key, now) != now]
        for key in (*attributes.changed(WITH_FLAGS), *written):
            saver.carried[key], saver.moved_late = (
                attributes.modules[key[0]],
                f"the attribute {attributes.label(key)}",
            )
            saver.totals.pop(key, None)
        if collections.have_changed():
            saver.carries_collections, saver.moved_late = True, saver.moved_late or "a list or a dict"


def _versions(saver: StateSaver) -> dict[Key, int]:
    held = ((id(keeper), name, value) for keeper in saver.keepers for name, value in vars(keeper).items())
    return {(owner, name): version(value) for owner, name, value in held if isinstance(value, Tensor)}
