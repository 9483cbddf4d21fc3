"""Snapshots of all that a pass may change, from which a failed batch is redone.

A batch that runs twice must leave everything as one run would. So its state is saved before it first runs,
with no device sync, and put back before each further run. What has no copy is watched instead, and a redo
that would need it raises. docs/retries.md says what users are promised.

    saver.py         `StateSaver` takes the snapshots of a job. Start reading here.
    zero_grad.py     What the hooks around `zero_grad` change, which a retry changes again.
    model/           Buffers, weights, attributes, collections and metrics of the model and the trainer.
    batch/           The batch as it arrived.
    loss_function/   The variables that a plain loop's loss function reads from the loop.
    outside/         What the user's code keeps anywhere else: globals, closures and helper objects.
    rng/             Random state.
    optimizer/       Learning rates and schedulers, and the gradients of weights outside the model.
    values/          What the others share: how the value of one variable is saved, compared and restored.
"""
