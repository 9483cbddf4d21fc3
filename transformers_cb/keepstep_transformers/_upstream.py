"""The probes of the Trainer's private names. It imports nothing that an old transformers lacks."""

import importlib

from keepstep import UnsupportedError
from keepstep._patching import require, require_used


def probe() -> None:
    """Before the rest of the adapter is imported, and for `python -m keepstep check`."""
    transformers = importlib.import_module("transformers")
    kind = transformers.Trainer
    try:
        require(kind, "_inner_training_loop _prepare_for_training _init_training_state _run_epoch")
        require(kind, "_prepare_inputs _prepare_input _get_num_items_in_batch _maybe_log_save_evaluate")
        require(kind, "_save_checkpoint _get_output_dir _move_model_to_device _load_rng_state _evaluate")
        require(kind, "get_cp_size get_sp_size")
        require_used(kind, "skip_first_batches EvalLoopContainer")
        require_used(kind, "_train_batch_size deepspeed_load_checkpoint load_fsdp_optimizer gather_function")
    except UnsupportedError as error:
        problem = f"transformers {transformers.__version__} is not supported. keepstep needs 5.17 or later"
        raise UnsupportedError(f"{problem}: {error}") from None
    importlib.import_module("accelerate")
