"""Requires the names of transformers that are private, or that its documentation does not promise.

This module imports nothing that an old transformers lacks, so that it can name the version that is needed.
"""

import importlib

from keepstep import UnsupportedError
from keepstep._patching import require, require_used


def require_names() -> None:
    """Raises UnsupportedError if the adapter cannot run. `python -m keepstep check` calls it too."""
    import transformers

    try:
        _require_trainer(transformers.Trainer)
        require(transformers.Seq2SeqTrainer, "_pad_tensors_to_max_len")
    except UnsupportedError as error:
        problem = f"transformers {transformers.__version__} is not supported. keepstep needs 5.17 or later"
        raise UnsupportedError(f"{problem}: {error}") from None
    # transformers imports without accelerate, but no Trainer can be built.
    importlib.import_module("accelerate")


def _require_trainer(trainer: type) -> None:
    # The training loop is made of these methods.
    require(trainer, "_inner_training_loop _prepare_for_training _init_training_state _run_epoch")
    require(trainer, "call_model_init set_initial_training_values _move_model_to_device")
    require(trainer, "_maybe_log_save_evaluate _evaluate")
    # These fetch, measure and prepare its batches.
    require(trainer, "get_batch_samples _get_num_items_in_batch _prepare_inputs _prepare_input")
    require(trainer, "get_total_train_batch_size get_cp_size get_sp_size")
    # These save and resume.
    require(trainer, "_save_checkpoint _get_output_dir _load_rng_state")
    # Only an instance has these attributes.
    require_used(trainer, "_train_batch_size gather_function")
    # These globals of the Trainer's module are replaced, which has no effect unless its code reads them.
    require_used(trainer, "skip_first_batches EvalLoopContainer")
    require_used(trainer, "deepspeed_load_checkpoint load_fsdp_optimizer")
    require_used(importlib.import_module("transformers.trainer_jit_checkpoint"), "threading Timer")
