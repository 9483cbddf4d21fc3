"""Finds what a subclass of Trainer, or a patch on an instance, does in place of the stock methods."""

import inspect
from collections.abc import Callable

from transformers import Trainer


def prepares_own_inputs(trainer: Trainer) -> bool:
    """Tells whether `_prepare_inputs` is overridden.

    It must then run once for a batch and not for each pass, since it may be costly or have state.
    GRPOTrainer generates its completions there.
    """
    return getattr(trainer._prepare_inputs, "__func__", None) is not Trainer._prepare_inputs


def training_step_owner(trainer: Trainer) -> object:
    """Returns the class whose `training_step` runs backward, or the trainer if it has one of its own.

    That is the nearest one which calls no other. Overrides that lead to it through `super()` only surround
    it, and must not be repeated when a batch takes several passes.
    """
    if "training_step" in vars(trainer):
        return trainer
    for kind in type(trainer).__mro__:
        if "training_step" in vars(kind) and not _calls_training_step(vars(kind)["training_step"]):
            return kind
    return Trainer


def _calls_training_step(function: Callable[..., object]) -> bool:
    """Looks for the name in the function's bytecode, and in that of the functions nested in it."""
    outermost = getattr(inspect.unwrap(function), "__code__", None)
    if outermost is None:
        return False
    pending = [outermost]
    while pending:
        code = pending.pop()
        if "training_step" in code.co_names:
            return True
        pending += [constant for constant in code.co_consts if inspect.iscode(constant)]
    return False
