"""Holds back what a pass gives to `self.log`, until its batch has succeeded.

Lightning adds a logged value to the epoch's at once, and may reduce it over the ranks. A failed attempt would
then be counted, a batch in microbatches would count several times, and a rank that has failed would miss its
peers' reduction.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch

from keepstep._patching import overridden, replaced, wrapped
from keepstep._session import Logged

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.trainer.connectors.logger_connector.result import _METRICS, _ResultCollection

# A rank with no batch needs these options of `self.log` to repeat a peer's call.
_SHARED_OPTIONS = (
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "reduce_fx",
    "enable_graph",
    "sync_dist",
    "add_dataloader_idx",
    "metric_attribute",
)


@contextmanager
def held_back(trainer: "Trainer") -> Iterator[list[Logged]]:
    """Surrounds a pass, and gives the list that collects what it logs."""
    logged: list[Logged] = []
    results = trainer._results
    with unwinding(trainer.lightning_module), ExitStack() as patches:
        # A prediction has no results, and cannot log.
        if results is not None:
            holder = _Holder(trainer, results, logged)
            patches.enter_context(overridden(results, "log", holder.hold))
            patches.enter_context(wrapped(results, "metrics", holder.metrics_with_held))
        yield logged


@contextmanager
def unwinding(module: "LightningModule") -> Iterator[None]:
    """If a pass fails, puts back two attributes that Lightning sets for a step, and restores only on success.

    `_current_fx_name` is the hook under which values are logged. `forward` points at the step until a wrapper
    such as DDP calls it.
    """
    attributes = vars(module)
    forward = attributes.get("forward")
    hook = attributes["_current_fx_name"]
    try:
        yield
    except BaseException:
        attributes["_current_fx_name"] = hook
        if forward is None:
            attributes.pop("forward", None)
        else:
            attributes["forward"] = forward
        raise


class _Holder:
    """Takes the calls that `self.log` makes on the running loop's collection of results."""

    def __init__(self, trainer: "Trainer", results: "_ResultCollection", logged: list[Logged]) -> None:
        self._connector = trainer._logger_connector
        self._results = results
        self._logged = logged

    # A compiled step may log, and Lightning keeps its own `log` out of the graph in the same way.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hold(self, hook: str, name: str, value: object, **options: Any) -> None:
        """`value` is a tensor or a torchmetrics Metric."""
        if isinstance(value, torch.Tensor) and not options["enable_graph"]:
            value = value.detach()
        shared = None
        if not isinstance(value, torch.Tensor) or _is_synced_by_all(options):
            shared = {option: options[option] for option in _SHARED_OPTIONS}
        reduction = reduction_of(options)
        if hook == "on_after_backward":
            # Only after the last microbatch are the gradients, and so their norms, those of the batch.
            reduction = "last"
        entry = Logged(
            key=(hook, name),
            value=value,
            reduction=reduction,
            batch_size=options.get("batch_size"),
            shared=shared,
            own=options,
            step_value=getattr(value, "_forward_cache", None),
        )
        self._logged.append(entry)
        if not self._results:
            # Lightning does not ask an empty collection for its metrics, and so would miss the held ones.
            self._connector.callback_metrics.update(self._results.metrics(True)["callback"])

    def metrics_with_held(self, metrics: Callable[[bool], "_METRICS"], on_step: bool) -> "_METRICS":
        """A hook that reads `callback_metrics` during the pass sees this rank's held values, unsynced."""
        found = metrics(on_step)
        if not on_step:
            return found
        # A scratch collection gives each value the names and the form that Lightning would give it.
        scratch = type(self._results)(self._results.training)
        scratch.dataloader_idx = self._results.dataloader_idx
        for entry in self._logged:
            if entry.own and entry.own["on_step"]:
                options = entry.own | {"sync_dist": False, "batch_size": 1}
                scratch.log(*entry.key, entry.value, **options)
        held = scratch.metrics(on_step)
        found["callback"].update(held["callback"])
        found["log"].update(held["log"])
        found["pbar"].update(held["pbar"])
        return found


def _is_synced_by_all(options: Mapping[str, object]) -> bool:
    if options["rank_zero_only"] or options["sync_dist_group"]:
        return False
    return bool(options["sync_dist"])


def reduction_of(options: Mapping[str, object]) -> str:
    """Returns the name of `reduce_fx`, which is given as a string or as a function such as `torch.mean`."""
    reduce_fx = options["reduce_fx"]
    return str(getattr(reduce_fx, "__name__", reduce_fx)).lower()


def release(trainer: "Trainer", logged: Sequence[Logged]) -> None:
    """Logs the values of a batch that has succeeded. It is collective if any of them is synced."""
    for entry in logged:
        if entry.step_value is not None:
            # Lightning reads a Metric's value for the step from here, and later passes have overwritten it.
            entry.value._forward_cache = entry.step_value
        if entry.own:
            assert trainer._results is not None
            options = entry.own | {"batch_size": entry.batch_size}
            trainer._results.log(*entry.key, entry.value, **options)
        else:
            _repeat_peers_call(trainer.lightning_module, entry)


def _repeat_peers_call(module: "LightningModule", entry: Logged) -> None:
    """A rank with no batch must join the reduction. With a batch size of 0, it adds nothing to a mean."""
    assert entry.shared is not None
    options: dict[str, Any] = entry.shared
    hook, name = entry.key
    value = entry.value
    if value is None:
        # The peer has logged a Metric, of which this rank has its own.
        value = module.get_submodule(options["metric_attribute"])
    with replaced(module, "_current_fx_name", hook):
        module.log(name, value, batch_size=0, **options)
