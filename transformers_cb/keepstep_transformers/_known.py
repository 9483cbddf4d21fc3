"""Tells the core when the Trainer's loss is a stock one."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from keepstep._patching import wrapped
from keepstep._session import LossObserver, stock_models, stock_trainers


@contextmanager
def watching_stock_losses(trainer: Any, observer: LossObserver, batch: Any) -> Iterator[None]:
    """Around a pass of a part of the `batch`. It patches the classes, where a subclass's `super()` looks."""

    def compute_loss(kind: type, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given["self"] is not trainer:
            return original(*args, **kwargs)
        inputs = dict(given["inputs"])  # The stock function may take the labels out.
        weigh = partial(stock_trainers.weight_of, kind, trainer, given["model"], inputs)
        # GRPO's batch has a count of its own, which is one more field.
        arguments = {
            f"inputs[{name!r}]" if name == "num_items_in_batch" else name: v for name, v in inputs.items()
        }
        arguments["num_items_in_batch"] = given.get("num_items_in_batch")
        return observer.call(partial(original, *args, **kwargs), arguments, weigh)

    with ExitStack() as patches:
        for kind in stock_trainers.classes_of(trainer):
            if "compute_loss" in vars(kind):
                patches.enter_context(wrapped(kind, "compute_loss", partial(compute_loss, kind)))
        yield
    if unknown := stock_trainers.check_packed_row(trainer, batch):
        observer.refuse(unknown.reason)


def stock_weight_of(trainer: Any, batch: Any) -> Any:
    """The `weight=` of an evaluation's loss, if all that runs is stock and treats each row by itself."""
    kind = stock_trainers.classes_of(trainer)[0]
    if type(trainer).compute_loss is not kind.compute_loss:
        return None
    if not stock_models.is_stock(type(trainer).prediction_step) or "position_ids" in batch:
        return None
    if "labels" in batch or kind.__module__.startswith("trl."):
        weight = stock_trainers.weight_of(kind, trainer, trainer.model, batch)
        if isinstance(weight, stock_models.UnknownLoss):
            return None
        return weight
    if stock_trainers.check_model(trainer.model, batch) is not None:
        return None
    return "samples"
