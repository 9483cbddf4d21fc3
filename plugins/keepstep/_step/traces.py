"""What a step leaves on the model for the user, kept so that an abandoned attempt leaves nothing."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._step.fields import tensors
from keepstep._tree import read_all


class Traces:
    """The states of torchmetrics, collected outputs, and train or eval modes."""

    def __init__(self, modules: Sequence[nn.Module], metrics: Sequence[Any]) -> None:
        self._modules, self._modes = modules, read_all(modules, "training")
        attributes = [value for name, value in vars(modules[0]).items() if not name.startswith("__")]
        attributes += [
            item for value in attributes if type(value) in (dict, defaultdict) for item in value.values()
        ]
        self._lists = [(value, len(value)) for value in attributes if type(value) is list]
        self.metrics = [(metric, dict(vars(metric)), _states(metric)) for metric in metrics]

    def restore(self) -> None:
        for module, mode in zip(self._modules, self._modes, strict=True):
            if module.training != mode:
                module.training = mode
        for outputs, length in self._lists:
            if next(tensors(outputs[length:]), None):  # notes that hold no tensor are the user's own
                del outputs[length:]
        for metric, attributes, states in self.metrics:
            vars(metric).update(attributes)
            for name, saved in states.items():  # in place, because a MetricCollection shares states
                if isinstance(saved, Tensor):
                    with torch.inference_mode(attributes[name].is_inference()), torch.no_grad():
                        attributes[name].copy_(saved)
                else:
                    attributes[name][:] = saved


def settings(model: nn.Module) -> dict[tuple[int, str], tuple[nn.Module, Any]]:
    """The plain attributes of the model and its children, such as a loss weight that a schedule sets."""
    return {
        (id(module), name): (module, value)
        for module in (model, *model.children())
        for name, value in vars(module).items()
        if isinstance(value, int | float | Tensor) and name != "training" and not is_metric(module)
    }


def is_metric(module: nn.Module) -> bool:
    return "_defaults" in vars(module) and "_reductions" in vars(module)


def _states(metric: Any) -> dict[str, Any]:
    states = {name: getattr(metric, name) for name in metric._defaults}
    return {name: s.detach().clone() if isinstance(s, Tensor) else list(s) for name, s in states.items()}
