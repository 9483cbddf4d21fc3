"""The hooks with which Composer's ranks vote on out-of-memory, under FSDP1 and a microbatch size of 'auto'.

A rank that has run out of memory waits in an all-reduce. The hooks have its peers join that before each of
FSDP's own collectives, in which they would otherwise wait for it for ever.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from composer import State

from keepstep_composer._upstream import trainer_module


def new_vote(state: State) -> "partial[None]":
    """Returns a hook of Composer's, which raises if a peer is out of memory. Calling it is collective."""
    vote: partial[None] = trainer_module.generate_oom_hook(state.device)
    return vote


def has_hooks(state: State) -> bool:
    return bool(getattr(state, "automicrobatch_fsdp_hook_handles", None))


def remove_hooks(state: State) -> None:
    """Finds the hooks on the modules, because `composer.checkpoint.load` loses their handles."""
    # Each vote is a `partial` of a new closure, so only their code is the same.
    vote_code = new_vote(state).func.__code__
    for module in state.model.modules():
        for hooks in (module._forward_pre_hooks, module._backward_pre_hooks, module._backward_hooks):
            for key, hook in list(hooks.items()):
                if isinstance(hook, partial) and getattr(hook.func, "__code__", None) is vote_code:
                    del hooks[key]
    state.automicrobatch_fsdp_hook_handles = []
    # Composer also votes inside FSDP's `unshard`, which it patches for the whole process.
    trainer_module.patch_unshard_for_automicrobatching(auto_microbatch_size_found=True)


@contextmanager
def hooks_installed(state: State) -> Iterator[None]:
    """Installs the hooks exactly once on each of `state.fsdp_modules`."""
    remove_hooks(state)
    handles = trainer_module._readd_fsdp_sync_hooks(state.fsdp_modules, new_vote(state))
    state.automicrobatch_fsdp_hook_handles = handles
    try:
        yield
    finally:
        # Composer may have removed them by itself.
        if has_hooks(state):
            remove_hooks(state)
