"""Tells the core when a loss is the stock one of transformers or TRL, whose weighting of rows is known.

Only then can a batch be split, with no word from the user, and still give the same gradient.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor
from transformers import Trainer

from keepstep._patching import wrapped
from keepstep._session import LossObserver, stock_models, stock_trainers


@contextmanager
def watching_stock_losses(
    trainer: Trainer, observer: LossObserver, batch: Mapping[str, Tensor]
) -> Iterator[None]:
    """Shows the observer each stock `compute_loss` in a pass of `batch`, or of a microbatch of that."""

    def compute_loss(
        kind: type, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given["self"] is not trainer:
            return original(*args, **kwargs)
        # This is a copy, because the stock function may take the labels out.
        inputs = dict(given["inputs"])
        weigh = partial(stock_trainers.weight_of, kind, trainer, given["model"], inputs)
        fields = {_field_name(name): value for name, value in inputs.items()}
        fields["num_items_in_batch"] = given.get("num_items_in_batch")
        return observer.call(partial(original, *args, **kwargs), fields, weigh)

    with ExitStack() as patches:
        # The classes are patched and not the trainer, because that is where an override's `super()` looks.
        for kind in stock_trainers.classes_of(trainer):
            if "compute_loss" in vars(kind):
                patches.enter_context(wrapped(kind, "compute_loss", partial(compute_loss, kind)))
        yield
    if unknown := stock_trainers.check_packed_row(trainer, batch):
        observer.refuse(unknown.reason)


def _field_name(name: str) -> str:
    """GRPO's batch has a count of its own, which must not be taken for the argument of the same name."""
    if name == "num_items_in_batch":
        return f"inputs[{name!r}]"
    return name


def evaluation_weight(trainer: Trainer, batch: Mapping[str, Tensor]) -> stock_models.Weight | None:
    """Returns what an evaluation's loss is a mean over, if only stock code runs and no row sees another."""
    kind = stock_trainers.classes_of(trainer)[0]
    if type(trainer).compute_loss is not kind.compute_loss:
        return None
    if not stock_models.is_stock(type(trainer).prediction_step):
        return None
    if "position_ids" in batch:
        # Its rows may be packed sequences.
        return None
    # TRL's trainers compute a loss also from a batch with no labels.
    if "labels" in batch or kind.__module__.startswith("trl."):
        weight = stock_trainers.weight_of(kind, trainer, trainer.model, batch)
        if isinstance(weight, stock_models.UnknownLoss):
            return None
        return weight
    if stock_trainers.check_model(trainer.model, batch) is not None:
        return None
    return "samples"
