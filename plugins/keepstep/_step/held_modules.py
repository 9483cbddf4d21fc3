"""Finds the modules that a trainer holds besides its model, whose state a step may change too."""

from collections.abc import Iterable

from torch import nn

from keepstep._tree import unwrapped


def modules_held_by(holders: Iterable[object], model: nn.Module) -> list[nn.Module]:
    """Returns those in the holders' attributes and dicts, such as a teacher or a loss with weights."""
    pending: list[object] = []
    for holder in holders:
        for value in vars(holder).values():
            if type(value) is dict:
                pending.extend(value.values())
            else:
                pending.append(value)

    found = []
    while pending:
        value = pending.pop()
        if not isinstance(value, nn.Module):
            continue
        module = unwrapped(value)
        if module is model:
            continue
        if model in module.modules():
            # It is a shell around the model, such as a loss, so only its other children are new.
            pending.extend(module.children())
        else:
            found.append(module)
    return found
