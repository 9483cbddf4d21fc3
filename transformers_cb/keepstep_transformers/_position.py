"""Resumes at the next sample. The Trainer goes by its step count, which is wrong for another global batch."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from transformers import TrainerState
from transformers.trainer_utils import has_length

from keepstep import CheckpointError
from keepstep._patching import wrapped
from keepstep._session import say
from keepstep_transformers._order import Order
from keepstep_transformers._skipping import instead_of_skipping, skips_as_stock

_WAYS_OUT = (
    "Resume with the saved batch size, accumulation and number of ranks, or from the end of an epoch. To "
    "start the epoch again, set ignore_data_skip=True."
)


class _Place(NamedTuple):
    step: int
    epoch: int
    samples: int  # of that epoch, which all ranks together have trained on
    per_rank: int  # samples in one rank's batch
    batch: int  # samples in a batch of all ranks
    accumulation: int
    is_shifted: int  # whether the batch has ever changed, so that the step count no longer tells the place

    @property
    def window(self) -> int:
        return self.batch * self.accumulation

    def batching(self) -> str:
        return f"{self.accumulation} x {self.batch} samples in a step and a batch size of {self.per_rank}"


class Position:
    def __init__(self, trainer: Any, resumed: str | None, saved: object, patches: ExitStack) -> None:
        self._trainer, self._folder, self._saved = trainer, Path(resumed or ""), saved
        self._skips_as_stock = skips_as_stock(trainer)
        self._start: _Place | None = None  # of this epoch's run
        self._shifted: _Place | None = None  # where to resume, if the Trainer might go elsewhere
        self._order: Order | None = None  # if that is in the middle of an epoch
        patches.enter_context(wrapped(trainer, "_run_epoch", self._run_epoch))
        if resumed:
            patches.enter_context(wrapped(trainer, "set_initial_training_values", self._count_steps))
            patches.enter_context(wrapped(trainer, "_init_training_state", self._first_batch))

    def _place(self, step: int, epoch: int = 0) -> _Place:
        trainer, accumulation = self._trainer, self._trainer.args.gradient_accumulation_steps
        batch = trainer.get_total_train_batch_size(trainer.args) // accumulation
        batch = trainer._train_batch_size if trainer.accelerator.split_batches else batch
        return _Place(
            step, epoch, 0, trainer._train_batch_size, batch, accumulation, int(self._shifted is not None)
        )

    def saved(self) -> dict[str, int] | None:
        state, start = self._trainer.state, self._start
        if start is None:
            return None
        if state.epoch >= start.epoch + 1:
            return start._replace(step=state.global_step, epoch=start.epoch + 1, samples=0)._asdict()
        samples = start.samples + (state.global_step - start.step) * start.window
        return start._replace(step=state.global_step, samples=samples)._asdict()

    def _count_steps(self, count: Any, args: Any, loader: Any) -> Any:
        """The run keeps its step count, so the steps that remain are counted anew."""
        epochs, per_epoch, *sizes, max_steps = unchanged = count(args, loader)
        state = TrainerState.load_from_json(str(self._folder / "trainer_state.json"))
        now = self._place(state.global_step)
        then = self._read(state) or self._infer(state, loader, now)
        if then is None or (then.batching() == now.batching() and not then.is_shifted):
            return unchanged
        epoch, samples = then.epoch, 0 if args.ignore_data_skip else then.samples
        self._order = Order.of(loader) if samples else None
        if samples and not self._order and then.batching() != now.batching():
            raise CheckpointError(
                f"{self._folder} was saved in the middle of an epoch, with {then.batching()}. This run has "
                f"{now.batching()}. Its loader's order may depend on that, so samples could be skipped or "
                f"repeated. {_WAYS_OUT}"
            )
        if has_length(loader):
            left = (
                self._batches(loader, samples, now.batch)
                if self._order
                else len(loader) - samples // now.batch
            )
            if left <= 0:
                epoch, samples, left, self._order = epoch + 1, 0, len(loader), None
            epoch_ends_at = now.step + math.ceil(left / now.accumulation)
            if args.max_steps > 0:
                epochs = epoch + 1 + max(0, math.ceil((max_steps - epoch_ends_at) / per_epoch))
            else:
                max_steps = epoch_ends_at + math.ceil((args.num_train_epochs - epoch - 1) * per_epoch)
        self._shifted = now._replace(epoch=epoch, samples=samples)
        if then.window != now.window:
            say(
                f"ElasticResume: the global batch size changes from {then.window} to {now.window}. The run "
                f"goes on after {samples} samples of epoch {epoch + 1}, and ends at step {max_steps}."
            )
        return epochs, per_epoch, *sizes, max_steps

    def _batches(self, loader: Any, start: int, batch: int) -> int:
        rounded = math.floor if self._trainer.args.dataloader_drop_last else math.ceil
        return int(rounded((self._trainer.num_examples(loader) - start) / batch))

    def _read(self, state: Any) -> _Place | None:
        """None unless it is whole, and of this save."""
        saved = self._saved if isinstance(self._saved, dict) else {}
        if saved.keys() != set(_Place._fields) or not all(type(n) is int and n >= 0 for n in saved.values()):
            return None
        place = _Place(**saved)
        return (
            place
            if place.window and place.step == state.global_step and place.epoch == int(state.epoch)
            else None
        )

    def _infer(self, state: Any, loader: Any, now: _Place) -> _Place | None:
        """For a checkpoint that was written without keepstep. None if it shows no change."""
        trainer, args = self._trainer, self._trainer.args
        ranks = 0 if args.save_on_each_node else len(list(self._folder.glob("rng_state*.pth")))
        ranks = ranks or args.world_size
        is_alike = (ranks, state.train_batch_size) == (args.world_size, trainer._train_batch_size)
        if not has_length(loader):
            if is_alike or args.ignore_data_skip:
                return None
            raise CheckpointError(
                f"{self._folder} was saved on {ranks} ranks with a batch size of {state.train_batch_size}, "
                f"and does not tell how far it had come in a stream. {_WAYS_OUT}"
            )
        epoch, steps = divmod(state.global_step, math.ceil(len(loader) / now.accumulation))
        if is_alike and math.isclose(epoch + steps * now.accumulation / len(loader), state.epoch):
            return None
        batch = state.train_batch_size * (1 if trainer.accelerator.split_batches else ranks)
        length = len(loader) if is_alike else self._batches(loader, 0, batch)
        epoch, batches = divmod(round(state.epoch * length), length)
        accumulation = max(1, round(state.epoch * length / max(1, state.global_step)))
        return _Place(
            state.global_step,
            epoch,
            batches * batch,
            state.train_batch_size,
            batch,
            accumulation,
            is_shifted=1,
        )

    def _first_batch(self, find: Any, *args: Any, **kwargs: Any) -> Any:
        """The epoch, and the batches of it that the Trainer counts as done, which must be whole windows."""
        found, place = find(*args, **kwargs), self._shifted
        return (place.epoch, place.samples // place.window * place.accumulation) if place else found

    def _run_epoch(self, run: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        self._start = start = self._place(trainer.state.global_step, kwargs["epoch"])
        with ExitStack() as patches:
            if start.epoch == kwargs["epochs_trained"]:
                skipped = kwargs["steps_trained_in_current_epoch"] * start.batch
                self._start = start._replace(samples=self._shifted.samples if self._shifted else skipped)
            if self._order and self._start.samples and self._skips_as_stock:
                loader = kwargs["train_dataloader"]
                patches.enter_context(self._order.starting_at(self._start.samples))
                patches.enter_context(instead_of_skipping(loader, lambda: loader))
            run(**kwargs)
