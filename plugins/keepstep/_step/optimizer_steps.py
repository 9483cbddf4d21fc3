"""Notices each optimizer's step inside a manual step, however the user has come by the optimizer."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from weakref import WeakSet

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from keepstep._engines import Zero
from keepstep._patching import never_compiled, wrapped
from keepstep._step.window import Window

_Arguments = tuple[tuple[object, ...], dict[str, object]]


@contextmanager
def watching_optimizers(
    window: Window, commit: Callable[[], None], others: WeakSet[Optimizer]
) -> Iterator[None]:
    """Calls `commit` before one of the trainer's optimizers changes anything.

    Any other that steps is only added to `others`. A rank may have such an optimizer to itself, as for an
    inner loop over its inputs, so the ranks cannot meet there.
    """
    engine = window.engine
    own = {id(each) for each in (*window.optimizers(), *engine.inner_optimizers(window.optimizers()))}
    with ExitStack() as hooks:
        hooks.enter_context(
            register_optimizer_step_pre_hook(partial(_before_step, window, own, commit, others))
        )
        if isinstance(engine, Zero) and engine.trains:
            # DeepSpeed's optimizer takes no hooks, and is half way through its step when the user's runs.
            hooks.enter_context(wrapped(engine.optimizer, "step", partial(_commit_first, commit)))
        yield


@never_compiled
def _before_step(
    window: Window,
    own: Container[int],
    commit: Callable[[], None],
    others: WeakSet[Optimizer],
    optimizer: Optimizer,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> _Arguments | None:
    """Returns other arguments for `step` if its closure can still fail with no harm done."""
    if id(optimizer) not in own:
        others.add(optimizer)
        return None

    def before_update() -> None:
        commit()
        window.manual_history.note_update(optimizer)

    if _begins_with_closure(optimizer):
        closure = kwargs.get("closure")
        if callable(closure):
            return args, kwargs | {"closure": partial(_commit_after, before_update, closure)}
        # The first argument is the optimizer itself.
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(_commit_after, before_update, args[1]), *args[2:]), kwargs
    before_update()
    return None


def _begins_with_closure(optimizer: Optimizer) -> bool:
    """Torch's optimizers change nothing before their closure has returned. Others, such as SAM, may."""
    return type(optimizer).step.__module__.startswith("torch.optim.")


def _commit_first(
    commit: Callable[[], None], step: Callable[..., object], *args: object, **kwargs: object
) -> object:
    commit()
    return step(*args, **kwargs)


def _commit_after(commit: Callable[[], None], closure: Callable[[], object]) -> object:
    loss = closure()
    commit()
    return loss
