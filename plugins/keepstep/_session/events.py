"""The moments of a trainer's run that an adapter tells the session of."""

import enum
from typing import NamedTuple


class Event(enum.Enum):
    """All ranks emit the same events in the same order.

    `Session.emit` acts on a few of them itself. For any other, it calls the guards' hook of that name.
    """

    # These apply to any trainer.

    # The model is complete, and has its optimizers.
    MODEL_READY = "model_ready"
    # The engine has taken the model, for training or for evaluation.
    ENGINE_READY = "engine_ready"
    # A training pass begins, and it has ended. They come once for each call of `Step.run`.
    BEFORE_FORWARD = "before_forward"
    AFTER_BACKWARD = "after_backward"
    # A training batch is over, with its optimizer step. This comes also on a rank that had no batch.
    BATCH_ENDED = "batch_ended"
    # The trainer's loggers take metrics now. One rank may emit it alone.
    LOGGING = "logging"
    # The handlers of the signals that any rank has received may run now, on all ranks together.
    BETWEEN_STEPS = "between_steps"
    # The trainer is about to write a checkpoint. `emit` returns once the weights are final.
    BEFORE_SAVING = "before_saving"

    # These are for a trainer that does what they describe.

    # It comes in place of BETWEEN_STEPS while gradients accumulate, which a checkpoint would lose.
    WITHIN_STEP = "within_step"
    # The trainer counts its steps before its loop. Guards that cannot run switch off now, so `needs` holds.
    COUNTING_BATCHES = "counting_batches"
    # No training batch remains, and the trainer's hooks may now save or change the model.
    TRAINING_ENDED = "training_ended"
    # The user has loaded other weights in the middle of a loop. One rank may emit it alone.
    WEIGHTS_LOADED = "weights_loaded"
    # The model is the user's again, although the session goes on.
    RELEASE_MODEL = "release_model"
    # The trainer is about to shard each child of the model by itself, so the children must share nothing.
    BEFORE_SHARDING_CHILDREN = "before_sharding_children"
    # They surround a hook in which the user prepares training, so that an `eval()` there is meant to last.
    BEFORE_START_HOOK = "before_start_hook"
    AFTER_START_HOOK = "after_start_hook"
    # They surround the trainer's own call of `train()` on the whole model.
    BEFORE_TRAIN_MODE = "before_train_mode"
    AFTER_TRAIN_MODE = "after_train_mode"
    # A trainer with a retry loop of its own begins a batch, and begins each attempt at it.
    BATCH_STARTED = "batch_started"
    TRAINERS_ATTEMPT_STARTED = "trainers_attempt_started"


class MicrobatchSizeResumed(NamedTuple):
    """A trainer with microbatches of its own goes on at the size in its checkpoint, and not at the user's."""

    configured: int
    saved: int
