"""What a step leaves on the model for the user, kept so that an abandoned attempt leaves nothing."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._step.fields import tensors
from keepstep._tree import read_all


class SideEffects:
    """The states of torchmetrics, collected outputs, and train or eval modes."""

    def __init__(self, modules: Sequence[nn.Module], metrics: Sequence[Any]) -> None:
        self._modules, self._modes = modules, read_all(modules, "training")
        attributes = [value for name, value in vars(modules[0]).items() if not name.startswith("__")]
        attributes += [item for v in attributes if type(v) in (dict, defaultdict) for item in v.values()]
        self._lists = [(value, len(value)) for value in attributes if type(value) is list]
        self._metrics = [(metric, dict(vars(metric)), _states(metric)) for metric in metrics]

    def restore(self) -> None:
        for module, mode in zip(self._modules, self._modes, strict=True):
            if module.training != mode:
                module.training = mode
        for outputs, length in self._lists:
            if next(tensors(outputs[length:]), None):  # notes that hold no tensor are the user's own
                del outputs[length:]
        for metric, attributes, states in self._metrics:
            vars(metric).update(attributes)
            for name, saved in states.items():  # in place, because a MetricCollection shares states
                if isinstance(saved, Tensor):
                    with torch.inference_mode(attributes[name].is_inference()), torch.no_grad():
                        attributes[name].copy_(saved)
                else:
                    attributes[name][:] = saved

    def batch_value(self, metric: Any) -> Any:
        """What a torchmetrics Metric computes from its updates since. None if its states do not tell."""
        before = next((states for known, _, states in self._metrics if known is metric), {})
        twin = copy.copy(metric)
        for name, saved in before.items():
            if isinstance(now := getattr(metric, name), list):
                vars(twin)[name] = now[len(saved) :]
            elif getattr(metric._reductions[name], "__name__", "") == "dim_zero_sum":
                vars(twin)[name] = now - saved
            else:
                return None
        value = type(metric).compute(twin) if before else None  # the class's method does not sync
        return value.squeeze() if isinstance(value, Tensor) else None


def is_metric(module: nn.Module) -> bool:
    return "_defaults" in vars(module) and "_reductions" in vars(module)


def _states(metric: Any) -> dict[str, Any]:
    states = {name: getattr(metric, name) for name in metric._defaults}
    return {name: s.detach().clone() if isinstance(s, Tensor) else list(s) for name, s in states.items()}
