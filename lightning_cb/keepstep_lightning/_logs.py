"""Holds back `self.log` during a pass, so that each value is logged once, and only if its batch counts."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from keepstep._adapter import Logged, Step
from keepstep._patching import overridden, replaced, wrapped

# The options of `log` that a rank needs to repeat a peer's call.
_SHARED = ["prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist"]
_SHARED += ["add_dataloader_idx", "metric_attribute"]


class _Holder(list[Logged]):
    def __init__(self, trainer: Any) -> None:
        self._results, self._connector = trainer._results, trainer._logger_connector

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, hook: str, name: str, value: Any, **options: Any) -> None:
        is_tensor, size = isinstance(value, torch.Tensor), options.get("batch_size")
        value = value.detach() if is_tensor and not options["enable_graph"] else value
        is_synced = options["sync_dist"] and not (options["rank_zero_only"] or options["sync_dist_group"])
        shared = {key: options[key] for key in _SHARED} if is_synced or not is_tensor else None
        step_value = getattr(value, "_forward_cache", None)
        self.append(Logged((hook, name), value, reduction_of(options), size, shared, options, step_value))
        if not self._results:  # Lightning does not ask an empty collection for its metrics
            self._connector.callback_metrics.update(self._results.metrics(True)["callback"])

    def with_held(self, metrics: Any, on_step: bool) -> Any:
        """A hook that reads `callback_metrics` in the pass sees this rank's held values, unsynced."""
        found, scratch = metrics(on_step), type(self._results)(self._results.training)
        scratch.dataloader_idx = self._results.dataloader_idx
        for entry in (entry for entry in self if on_step and entry.own["on_step"]):
            scratch.log(*entry.key, entry.value, **entry.own | {"sync_dist": False, "batch_size": 1})
        for kind, values in scratch.metrics(on_step).items():
            found[kind].update(values)
        return found


class HoldingStep(Step):
    def __init__(self, batch: Any, trainer: Any, loader: Any) -> None:
        super().__init__(batch)
        self._trainer, self.loader_batch_size = trainer, getattr(loader, "batch_size", None)
        self.may_split = bool(trainer.callbacks)  # the batch size finder removes them, and must see failures

    @contextmanager
    def around_pass(self) -> Iterator[list[Logged]]:
        holder, attributes = _Holder(self._trainer), vars(self._trainer.lightning_module)
        forward, hook_name = attributes.get("forward"), attributes["_current_fx_name"]
        try:
            with ExitStack() as patches:
                if (results := self._trainer._results) is not None:  # a prediction has none
                    patches.enter_context(overridden(results, "log", holder.log))
                    patches.enter_context(wrapped(results, "metrics", holder.with_held))
                yield holder
        except BaseException:
            attributes.pop("forward", None)  # Lightning points it at the step until the engine calls it
            attributes.update({"forward": forward} if forward else {}, _current_fx_name=hook_name)
            raise


def release(trainer: Any, logged: Sequence[Logged]) -> None:
    module = trainer.lightning_module
    for (hook, name), value, _, size, shared, options, step_value in logged:
        if step_value is not None:
            value._forward_cache = step_value
        if options:
            trainer._results.log(hook, name, value, **options | {"batch_size": size})
            continue
        with replaced(module, "_current_fx_name", hook):
            filler = module.get_submodule(shared["metric_attribute"]) if value is None else value
            module.log(name, filler, batch_size=0, **shared)


def reduction_of(options: dict[str, Any]) -> str:
    return str(getattr(options["reduce_fx"], "__name__", options["reduce_fx"])).lower()
