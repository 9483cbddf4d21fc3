"""The Trainer's skip of a resumed epoch's first batches."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from accelerate import skip_first_batches
from transformers import Trainer
from transformers import trainer as trainer_module

from keepstep._patching import wrapped
from keepstep_transformers._upstream import has_own_skip


def skips_as_stock(trainer: Trainer) -> bool:
    """False if the user has turned the skip off, or has put their own in its place."""
    if trainer.args.ignore_data_skip or trainer_module.skip_first_batches is not skip_first_batches:
        return False
    return not has_own_skip(trainer)


def instead_of_skipping(loader: object, rest: Callable[[], object]) -> AbstractContextManager[None]:
    """The Trainer reads `rest()` in place of what is left of that loader."""

    def skip(original: Callable[..., object], given: object, *args: object, **kwargs: object) -> object:
        if given is loader:
            return rest()
        return original(given, *args, **kwargs)

    return wrapped(trainer_module, "skip_first_batches", skip)
