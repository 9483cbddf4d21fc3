"""Has the Trainer resume at the next sample. It goes by its step count, which is wrong for another batch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from torch.utils.data import DataLoader
from transformers import Trainer, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from keepstep._patching import wrapped
from keepstep._session import Batching, ResumedRun, SamplePosition, SavedRun, Schedule
from keepstep_transformers._sample_order import sample_order
from keepstep_transformers._skipping import instead_of_skipping, skips_as_stock
from keepstep_transformers._upstream import Epochs, EpochStart


class Position:
    """Gives a SamplePosition the Trainer's numbers, and has the Trainer go by its answers."""

    def __init__(
        self, trainer: Trainer, epochs: Epochs, resumed: str | None, stored: object, patches: ExitStack
    ) -> None:
        """`resumed` is the folder of a checkpoint, and `stored` is what `saved` has returned for it."""
        self._trainer = trainer
        self._stored = stored
        self._position = SamplePosition()
        self._skips_as_stock = skips_as_stock(trainer)
        epochs.surround(self._around_epoch)
        if resumed:
            count_steps = partial(self._count_steps, Path(resumed))
            patches.enter_context(wrapped(trainer, "set_initial_training_values", count_steps))
            epochs.follow(self._position)

    def saved(self) -> dict[str, int] | None:
        state = self._trainer.state
        return self._position.state(state.global_step, state.epoch)

    def _batching(self) -> Batching:
        trainer = self._trainer
        accumulation = trainer.args.gradient_accumulation_steps
        batch = trainer.get_total_train_batch_size(trainer.args) // accumulation
        if trainer.accelerator.split_batches:
            batch = trainer._train_batch_size
        return Batching(trainer._train_batch_size, batch, accumulation)

    def _saved_run(self, folder: Path) -> SavedRun:
        args = self._trainer.args
        state = TrainerState.load_from_json(str(folder / "trainer_state.json"))
        # Each rank has written its random state, but a node may see only its own files.
        ranks = len(list(folder.glob("rng_state*.pth")))
        if ranks == 0 or args.save_on_each_node:
            ranks = args.world_size
        return SavedRun(
            name=str(folder),
            step=state.global_step,
            epoch=state.epoch,
            per_rank=state.train_batch_size,
            ranks=ranks,
            position=self._stored,
        )

    def _resumed_run(self, args: TrainingArguments, loader: DataLoader[object]) -> ResumedRun:
        length = None
        if has_length(loader):
            length = len(loader)
        epochs = args.num_train_epochs
        if args.max_steps > 0:
            epochs = None
        return ResumedRun(
            find_order=partial(sample_order, loader),
            length=length,
            count_samples=partial(self._trainer.num_examples, loader),
            batching=self._batching(),
            ranks=args.world_size,
            splits_batches=self._trainer.accelerator.split_batches,
            drops_last=args.dataloader_drop_last,
            ignores_place=args.ignore_data_skip,
            epochs=epochs,
        )

    def _count_steps(
        self,
        folder: Path,
        count: Callable[..., tuple[int, ...]],
        args: TrainingArguments,
        loader: DataLoader[object],
        *more: object,
    ) -> tuple[int, ...]:
        epochs, steps_per_epoch, *sizes, max_steps = count(args, loader, *more)
        schedule = self._position.resume(
            self._saved_run(folder),
            self._resumed_run(args, loader),
            Schedule(epochs, steps_per_epoch, max_steps),
        )
        return schedule.epochs, steps_per_epoch, *sizes, schedule.max_steps

    @contextmanager
    def _around_epoch(self, start: EpochStart) -> Iterator[None]:
        step = self._trainer.state.global_step
        self._position.begin_epoch(step, start.number, self._batching(), start.skipped)

        skipping_samples = self._position.skipping_samples()
        if skipping_samples is None or not self._skips_as_stock:
            yield
            return
        with skipping_samples, instead_of_skipping(start.loader, lambda: start.loader):
            yield
