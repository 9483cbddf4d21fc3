"""Puts Lightning's steps on the core's stepper. Lightning's private names are used here and in `_logs`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from inspect import signature
from typing import Any

from keepstep._auto_microbatch import AutoMicrobatch, optimizer_step
from keepstep._errors import UnsupportedError
from keepstep._patching import replaced
from keepstep._report import warn
from keepstep._suite import Guard, Stage, Suite
from keepstep.engines.base import require
from keepstep.protocol.team import Ranks
from keepstep.stepping.merging import Outcome, merged
from keepstep.stepping.snapshot import Traces
from keepstep.stepping.stepper import Pass, Task
from keepstep_lightning import _logs

_STEPS = {
    "fit": "training_step",
    "validate": "validation_step",
    "test": "test_step",
    "predict": "predict_step",
}


class Loops:
    def __init__(
        self, trainer: Any, suite: Suite, cleanup: ExitStack, close_session: Callable[[], None]
    ) -> None:
        self._trainer, self._module, self._suite = trainer, trainer.lightning_module, suite
        self._optimization = trainer.fit_loop.epoch_loop.automatic_optimization
        self._close_session = close_session
        self._stage: Stage | None = None
        self._evaluates_alone = False
        suite.check(self._check)
        if suite.needs_team():
            cleanup.enter_context(
                replaced(trainer, "_run_stage", partial(self._run_stage, trainer._run_stage))
            )

    def _check(self, guard: Guard) -> None:
        if not guard.needs_team:
            return
        require(self._trainer, ["_run_stage", "_results"], "this Lightning")
        require(self._optimization, ["_make_closure", "_training_step"], "this Lightning")
        if isinstance(guard, AutoMicrobatch):
            if self._trainer.state.fn == "fit" and not self._module.automatic_optimization:
                raise UnsupportedError(
                    "with manual optimization, a step may already have changed the weights."
                )
            if (
                "dataloader_iter"
                in signature(getattr(self._module, _STEPS[self._trainer.state.fn.value])).parameters
            ):
                raise UnsupportedError("a step that takes dataloader_iter has no batch that could be redone.")

    def _run_stage(self, run_stage: Callable[[], Any]) -> Any:
        trainer, team = self._trainer, None
        try:
            with self._suite.stage(
                trainer.strategy.root_device, trainer.world_size, trainer.state.fn == "fit"
            ) as stage:
                if stage:
                    self._stage, team = stage, stage.team
                    self._take_over(stage)
                return run_stage()
        except BaseException:
            self._close_session()  # another callback's on_exception may raise before ours runs
            if isinstance(team, Ranks) and team.stop.is_severed:
                _survive_failed_saves(trainer)
            raise
        finally:
            self._stage = None

    def _take_over(self, stage: Stage) -> None:
        def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
            stage.cleanup.enter_context(replaced(owner, name, partial(wrapper, getattr(owner, name))))

        strategy = self._trainer.strategy
        if self._suite.find(AutoMicrobatch):
            wrap(self._optimization, "_make_closure", self._make_closure)
            wrap(strategy, "optimizer_step", self._optimizer_step)
            wrap(strategy, "validation_step", self._evaluation_step)
            wrap(strategy, "test_step", self._evaluation_step)

    def _optimizer_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with optimizer_step():
            return step(*args, **kwargs)

    def _make_closure(self, make: Callable[..., Any], kwargs: Any, optimizer: Any, batch_index: int) -> Any:
        """Only the closure spans forward and backward. The optimizer steps once, after it."""
        closure = make(kwargs, optimizer, batch_index)
        closure.closure = partial(self._train, kwargs, closure._zero_grad_fn, closure._backward_fn, optimizer)
        return closure

    def _train(self, kwargs: Any, zero_grad: Any, backward: Any, optimizer: Any, *_: Any, **__: Any) -> Any:
        stage, sizes = self._stage, self._suite.find(AutoMicrobatch)
        assert stage and sizes

        def run(step: Pass) -> Any:
            with self._passing() as logs:
                result = self._optimization._training_step(kwargs | {"batch": step.batch})
                if backward and result.closure_loss is not None:
                    backward(result.closure_loss if step.share == 1 else result.closure_loss * step.share)
            return result, logs

        def finish(outcomes: list[Outcome], traces: Traces) -> Any:
            result = outcomes[-1].value[0]
            if len(outcomes) > 1:
                result.closure_loss = result.loss = merged(
                    [o._replace(value=o.value[0].loss) for o in outcomes]
                )
                result.extra = merged([o._replace(value=o.value[0].extra) for o in outcomes])
            return result, _logs.merge(
                [o._replace(value=o.value[1]) for o in outcomes], traces, sizes.splitter.loader_size
            )

        sizes.splitter.loader_size = getattr(self._trainer.train_dataloader, "batch_size", None)
        task = Task(kwargs["batch"], run, finish, sizes.sizes["train"], sizes.splitter)
        if zero_grad:
            zero_grad()
            task.before_replay = (
                optimizer.zero_grad
            )  # DeepSpeed's windows need not start where Lightning's do
        is_mid_window, closes = stage.engine.is_mid_window(), stage.engine.closes_window()
        opens = zero_grad is not None if is_mid_window is None else not is_mid_window
        closes = not self._trainer.fit_loop._should_accumulate() if closes is None else closes
        result, logs = stage.stepper.train(task, opens=opens, closes=closes)
        _logs.release(self._trainer._results, logs)
        return result

    def evaluation_started(self) -> None:
        """With replicated weights, ranks may have different numbers of batches, and then cannot vote."""
        stage, sizes = self._stage, self._suite.find(AutoMicrobatch)
        if stage and sizes:
            count = sum(self._trainer._active_loop.max_batches)
            size = sizes.sizes["eval"]
            counts, values = zip(
                *stage.team.exchange([-1 if count == float("inf") else count, size.value or 0]), strict=True
            )
            self._evaluates_alone = not stage.engine.gathers and (len(set(counts)) > 1 or -1 in counts)
            size.value = min(filter(None, values), default=None)

    def _evaluation_step(self, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        stage, sizes = self._stage, self._suite.find(AutoMicrobatch)
        assert stage and sizes

        def run(part: Pass) -> Any:
            with self._passing() as logs:
                return step(part.batch, *args), logs

        def finish(outcomes: list[Outcome], traces: Traces) -> Any:
            output = merged([outcome._replace(value=outcome.value[0]) for outcome in outcomes])
            return output, _logs.merge(
                [outcome._replace(value=outcome.value[1]) for outcome in outcomes],
                traces,
                sizes.splitter.loader_size,
            )

        loaders = self._trainer._active_loop._combined_loader.flattened
        sizes.splitter.loader_size = getattr(
            loaders[self._trainer._results.dataloader_idx or 0], "batch_size", None
        )
        task = Task(batch, run, finish, sizes.sizes["eval"], sizes.splitter)
        output, logs = stage.stepper.evaluate(task, alone=self._evaluates_alone)
        _logs.release(self._trainer._results, logs)
        return output

    @contextmanager
    def _passing(self) -> Iterator[list[_logs.Entry]]:
        attributes = vars(self._module)
        forward, hook_name = attributes.get("forward"), self._module._current_fx_name
        try:
            with _logs.held(self._trainer._results) as logs:
                yield logs
        except BaseException:
            # Lightning points `forward` at the step, and leaves it so if the engine's wrapper raises.
            attributes.pop("forward", None)
            attributes.update({"forward": forward} if forward else {}, _current_fx_name=hook_name)
            raise


def _survive_failed_saves(trainer: Any) -> None:
    """Until Lightning has handled the exception. A save on severed groups must not replace the real error."""
    save, on_exception, patches = trainer.save_checkpoint, trainer.strategy.on_exception, ExitStack()

    def try_to_save(path: Any, *args: Any, **kwargs: Any) -> None:
        with suppress(RuntimeError):
            return save(path, *args, **kwargs)  # type: ignore[no-any-return]
        warn(f"The ranks could not finish saving {path} together. It may be missing or incomplete.")

    def last_hook(exception: BaseException) -> None:
        patches.close()
        on_exception(exception)

    patches.enter_context(replaced(trainer, "save_checkpoint", try_to_save))
    patches.enter_context(replaced(trainer.strategy, "on_exception", last_hook))
