"""What `keepstep run` wraps in a process. The wrappers last as long as the process does.

They are installed in the middle of importing torch or a trainer, so they import all else when called.
"""

import functools
import importlib
import inspect
from types import ModuleType
from typing import Any

# The adapter of each trainer has a function `with_keepstep`, from the user's callbacks to those to be used.
_ADAPTERS = {
    "composer.trainer.trainer": "keepstep_composer._unasked",
    "transformers.trainer": "keepstep_transformers._unasked",
}


def install(module: ModuleType) -> None:
    if module.__name__ in _ADAPTERS:
        _wrap_constructor(module.Trainer, _ADAPTERS[module.__name__])
    else:
        _wrap_process_group(module)


def _wrap_constructor(trainer: Any, adapter: str) -> None:
    construct = trainer.__init__
    position = list(inspect.signature(construct).parameters).index("callbacks")

    @functools.wraps(construct)
    def construct_with_keepstep(*args: object, **kwargs: object) -> None:
        with_keepstep = importlib.import_module(adapter).with_keepstep
        if len(args) > position:
            args = (*args[:position], with_keepstep(args[position]), *args[position + 1 :])
        else:
            kwargs["callbacks"] = with_keepstep(kwargs.get("callbacks"))
        construct(*args, **kwargs)

    trainer.__init__ = construct_with_keepstep


def _wrap_process_group(c10d: Any) -> None:
    """No other module has imported the two functions yet, so every name for them gets the wrapper."""
    initialize = c10d.init_process_group
    destroy = c10d.destroy_process_group

    @functools.wraps(initialize)
    def initialize_and_watch(*args: object, **kwargs: object) -> None:
        initialize(*args, **kwargs)
        _rank_process().after_init_process_group()

    @functools.wraps(destroy)
    def leave_and_destroy(group: object = None) -> None:
        if group is None or group is c10d.GroupMember.WORLD:
            _rank_process().before_destroy_process_group()
        destroy(group)

    c10d.init_process_group = initialize_and_watch
    c10d.destroy_process_group = leave_and_destroy


def _rank_process() -> ModuleType:
    return importlib.import_module("keepstep._commands.rank_process")
