"""The names of transformers and accelerate that are private, and all in which their releases differ.

The rest of the adapter is written against what this module offers. It goes by what a release has, and never
by its number. It imports nothing that an old transformers lacks, so that it can name the release that is
needed.
"""

import importlib
import importlib.util
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from keepstep import UnsupportedError
from keepstep._patching import replaced, require, require_used, wrapped
from keepstep._session import SamplePosition

if TYPE_CHECKING:
    from transformers import Trainer


def require_names() -> None:
    """Raises UnsupportedError if the adapter cannot run. `python -m keepstep check` calls it too."""
    import transformers

    try:
        _require_trainer(transformers.Trainer)
        require(transformers.Seq2SeqTrainer, "_pad_tensors_to_max_len")
    except UnsupportedError as error:
        problem = f"transformers {transformers.__version__} is not supported. keepstep needs 4.57 or later"
        raise UnsupportedError(f"{problem}: {error}") from None
    # transformers imports without accelerate, but no Trainer can be built.
    importlib.import_module("accelerate")


def _require_trainer(trainer: type) -> None:
    # The training loop is made of these methods.
    require(trainer, "_inner_training_loop _maybe_log_save_evaluate _evaluate")
    require(trainer, "call_model_init set_initial_training_values _move_model_to_device")
    if _has_epoch_method():
        require(trainer, "_run_epoch _init_training_state")
    else:
        # These are the calls of the loop between which it finds its first epoch, and begins each.
        require(trainer, "_load_callback_state")
        called = vars(trainer)["_inner_training_loop"].__code__.co_names
        if not {"_load_callback_state", "init_training_references", "skip_first_batches"} <= set(called):
            raise UnsupportedError("its training loop is neither in one method nor has a _run_epoch.")
    # These fetch, measure and prepare its batches.
    require(trainer, "get_batch_samples _get_num_items_in_batch _prepare_inputs _prepare_input")
    require(trainer, "get_total_train_batch_size")
    # These save and resume.
    require(trainer, "_save_checkpoint _get_output_dir _load_rng_state")
    # Only an instance has these attributes.
    require_used(trainer, "_train_batch_size gather_function")
    # These globals of the Trainer's module are replaced, which has no effect unless its code reads them.
    require_used(trainer, "skip_first_batches EvalLoopContainer")
    require_used(trainer, "deepspeed_load_checkpoint load_fsdp_optimizer")
    if module := jit_checkpoint_module():
        require_used(module, "threading Timer")


def _stock_trainer() -> type["Trainer"]:
    kind: type[Trainer] = importlib.import_module("transformers").Trainer
    return kind


def _has_epoch_method() -> bool:
    """Before transformers 5.3, all of training is the one method `_inner_training_loop`."""
    return hasattr(_stock_trainer(), "_run_epoch")


def jit_checkpoint_module() -> ModuleType | None:
    """Returns the module that saves on SIGTERM. transformers 4 has none."""
    name = "transformers.trainer_jit_checkpoint"
    if importlib.util.find_spec(name) is None:
        return None
    return importlib.import_module(name)


def splits_samples(trainer: "Trainer") -> bool:
    """Whether context or sequence parallelism is on. Before accelerate 1.12 there is only the former."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return bool(getattr(config, "cp_size", 1) * getattr(config, "sp_size", 1) > 1)


def sets_epoch_of_batch_sampler() -> bool:
    """Whether the loop tells the epoch also to a batch sampler that accelerate has wrapped."""
    return _has_epoch_method() and "batch_sampler" in _stock_trainer()._run_epoch.__code__.co_consts


def has_own_skip(trainer: "Trainer") -> bool:
    """Whether the user overrides the method that skips batches, which the loop has from transformers 5.25."""
    name = "get_resumed_dataloader"
    stock = getattr(_stock_trainer(), name, None)
    return stock is not None and (getattr(type(trainer), name) is not stock or name in vars(trainer))


def loads_optimizer_shards() -> bool:
    """Whether accelerate gives a new optimizer a state to read shards into. Before 1.13 it reads none."""
    load = importlib.import_module("accelerate.utils.fsdp_utils").load_fsdp_optimizer
    return "get_optimizer_state_dict" in load.__code__.co_names


class UsersModes:
    """The modules' modes when `train` is called. Before transformers 5.3 it sets them before any event."""

    def __init__(self, trainer: "Trainer") -> None:
        self._modes = {}
        if not _has_epoch_method():
            self._modes = {module: module.training for module in trainer.model.modules()}

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Inside the block each module has the mode that the user has given it."""
        with ExitStack() as patches:
            for module, is_training in self._modes.items():
                patches.enter_context(replaced(module, "training", is_training))
            self._modes = {}
            yield


class EpochStart(NamedTuple):
    """The Trainer is about to open its loader."""

    number: int
    loader: Iterable[object]
    # It skips so many batches in the first epoch of a call of `train`. In a later epoch this is None.
    skipped: int | None


AroundEpoch = Callable[[EpochStart], AbstractContextManager[object]]


class Epochs:
    """Steps into the training loop where it finds its first batch, and around each of its epochs."""

    def __init__(self, trainer: "Trainer", patches: ExitStack) -> None:
        self._trainer = trainer
        self._around: list[AroundEpoch] = []
        self._position = SamplePosition()
        if _has_epoch_method():
            patches.enter_context(wrapped(trainer, "_init_training_state", self._init_training_state))
            patches.enter_context(wrapped(trainer, "_run_epoch", self._run_epoch))
            return
        # A loop that is one method keeps these numbers in its locals, so they are counted here as well.
        self._steps_per_epoch = 1
        self._batches_per_epoch = 0
        self._next_epoch = 0
        self._skipped: int | None = 0
        self._running_epoch = patches.enter_context(ExitStack())
        patches.enter_context(wrapped(trainer, "set_initial_training_values", self._count_steps))
        patches.enter_context(replaced(importlib.import_module("transformers.trainer"), "len", self._length))
        patches.enter_context(wrapped(trainer, "_load_callback_state", self._before_finding_place))
        patches.enter_context(wrapped(trainer.callback_handler, "on_epoch_begin", self._begin_epoch))
        patches.enter_context(wrapped(trainer.callback_handler, "on_train_end", self._end_training))

    def surround(self, around: AroundEpoch) -> None:
        """Each epoch runs inside that context, from after `on_epoch_begin`. A later one is the outer."""
        self._around.insert(0, around)

    def follow(self, position: SamplePosition) -> None:
        """A resumed run's first epoch begins and ends where the position says, if it has an opinion."""
        self._position = position

    @contextmanager
    def _inside(self, start: EpochStart) -> Iterator[None]:
        with ExitStack() as contexts:
            for around in self._around:
                contexts.enter_context(around(start))
            yield

    # From transformers 5.3

    def _init_training_state(self, find: Callable[..., object], *args: object, **kwargs: object) -> object:
        trainers_own = find(*args, **kwargs)
        return self._position.first_batch() or trainers_own

    def _run_epoch(self, run: Callable[..., None], **kwargs: Any) -> None:
        skipped = None
        if kwargs["epoch"] == kwargs["epochs_trained"]:
            skipped = kwargs["steps_trained_in_current_epoch"]
            if length := self._position.last_batch():
                # Older loops step after a short last window only if it ends at this count.
                accumulation = self._trainer.args.gradient_accumulation_steps
                kwargs["steps_in_epoch"] = length
                kwargs["num_update_steps_per_epoch"] = math.ceil(length / accumulation)
        with self._inside(EpochStart(kwargs["epoch"], kwargs["train_dataloader"], skipped)):
            run(**kwargs)

    # Before transformers 5.3

    def _count_steps(self, count: Callable[..., tuple[int, ...]], *args: object) -> tuple[int, ...]:
        counts = count(*args)
        _, self._steps_per_epoch, *_, self._batches_per_epoch, _ = counts
        return counts

    def _length(self, sized: Sized) -> int:
        """Stands for `len` in the Trainer's module, since the loop measures its loader again for each epoch.

        It must find the longest rank's length, and in a resumed epoch the count at which that ends.
        """
        if sized is not self._trainer.callback_handler.train_dataloader or not self._batches_per_epoch:
            return len(sized)
        if self._skipped is not None and (length := self._position.last_batch()):
            return length
        return self._batches_per_epoch

    def _before_finding_place(self, load_callback_state: Callable[[], None]) -> None:
        """The loop goes on to find its place from the step count, and then completes the state.

        So a run that must start elsewhere shows it, for that long, the count that leads there.
        """
        load_callback_state()
        state = self._trainer.state
        args = self._trainer.args
        step = state.global_step
        if first := self._position.first_batch():
            epoch, batches = first
            step = epoch * self._steps_per_epoch + batches // args.gradient_accumulation_steps
        self._next_epoch, steps_in_epoch = divmod(step, self._steps_per_epoch)
        if not args.ignore_data_skip:
            self._skipped = steps_in_epoch * args.gradient_accumulation_steps

        def complete_state(complete: Callable[..., None], *args: object) -> None:
            self._running_epoch.close()
            complete(*args)

        self._running_epoch.enter_context(replaced(state, "global_step", step))
        self._running_epoch.enter_context(wrapped(state, "init_training_references", complete_state))

    def _begin_epoch(self, notify: Callable[..., object], *args: object) -> object:
        self._running_epoch.close()
        control = notify(*args)
        start = EpochStart(self._next_epoch, self._trainer.callback_handler.train_dataloader, self._skipped)
        self._next_epoch += 1
        self._skipped = None
        self._running_epoch.enter_context(self._inside(start))
        return control

    def _end_training(self, notify: Callable[..., object], *args: object) -> object:
        self._running_epoch.close()
        return notify(*args)
