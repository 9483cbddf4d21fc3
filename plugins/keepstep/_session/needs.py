"""What the guards need of an adapter, so that it wraps no more of its trainer than that."""

from typing import NamedTuple


class Needs(NamedTuple):
    """It changes when a guard switches off, and when a loop starts or ends."""

    # Each of the trainer's loops must run inside `Session.loop`.
    loops: bool = False
    # The run's place in its data is kept, so training epochs must come from `Session.epoch`.
    position: bool = False
    # A step may return no loss, and a rank may run out of data before its peers.
    uneven_ranks: bool = False
    # That is so and there are peers, so all epochs must come from `Session.epoch`, which pads short ranks.
    padding: bool = False
    # Out-of-memory is recovered from, so the trainer's own ways to do that must stand back.
    remedies: bool = False
    # Calls that every rank must make are checked, if they are announced by `Session.collective`.
    same_calls: bool = False
    # The user's hooks at the start of training must be surrounded by their events.
    start_hooks: bool = False
    # A loss that holds the model must be pointed at the engine's wrapper.
    model_binding: bool = False

    # The rest are false outside a loop.

    # The ranks vote, so the events between batches must be emitted.
    votes: bool = False
    # Each batch must go through `Session.train` or `Session.evaluate`.
    steps: bool = False
    # A rank with no loss runs backward all the same, so the trainer must not skip that for it.
    backward_without_loss: bool = False
