"""keepstep's callbacks for the transformers Trainer, and so for TRL and sentence-transformers.

A TrainerCallback sees neither the batches nor the trainer, and cannot redo a step. So a callback here only
finds its trainer, whose methods are then wrapped for as long as a job runs.

Other ways in:
    _unasked         the callback that `keepstep run` adds
    axolotl          a plugin of axolotl
    ms_swift         a callback for ms-swift's registry

From a callback to a job:
    _callbacks       the public classes
    _upstream        the check that this version of transformers has the private names that are used
    _attaching       how a callback finds its trainer
    _entry_points    the trainer's `train`, `evaluate`, `predict` and `save_model`
    _job             one such call, with its session
    _host            the trainer, as the core sees it
    _overrides       what a subclass of Trainer has overridden
    _control         the check that all ranks' callbacks steer the loop alike

Running batches:
    _training        the batches and the optimizer steps of the training loop
    _training_step   the passes of one training batch
    _evaluation      the batches of the evaluation loop
    _evaluation_step the passes of one evaluation batch
    _steps           what both kinds of pass share
    _stock_losses    which losses are known to allow a split
    _gathers         accelerate's collectives, for ranks whose batches differ in size
    _predictions     an evaluation's results, kept on the host

Data and checkpoints:
    _data            the padding of ranks that run out of batches
    _checkpoints     keepstep's file in a checkpoint
    _shards          the loading of ZeRO's and FSDP1's shards
    _resume          resuming with the same batches and random state
    _position        resuming at the next sample, with another batch size
    _skipping        the Trainer's own skip of batches, which those two replace
"""

from keepstep_transformers._callbacks import (
    AutoMicrobatch,
    ElasticResume,
    ExactResume,
    HangReport,
    HealthCheck,
    KeepStep,
    Lockstep,
    LossCycleGuard,
    ParameterGuard,
    TrainMode,
)

__all__ = [
    "AutoMicrobatch",
    "ElasticResume",
    "ExactResume",
    "HangReport",
    "HealthCheck",
    "KeepStep",
    "Lockstep",
    "LossCycleGuard",
    "ParameterGuard",
    "TrainMode",
]
