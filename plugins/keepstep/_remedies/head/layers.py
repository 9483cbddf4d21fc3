"""Which of a model's layers make its logits."""

from contextlib import suppress

from torch import nn

from keepstep._tree import unwrapped

# A head's output is at least so many times as wide as its input. An MLP's is four times as wide.
_WIDER = 8


def find_heads(model: nn.Module) -> list[nn.Linear]:
    """Returns the linear layers that have an output for each word. An adapter on the head adds one."""
    found: list[nn.Linear] = []
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            # A model of transformers with no head raises these.
            with suppress(NotImplementedError, AttributeError):
                found += _widest_in(module.get_output_embeddings())  # type: ignore[operator]
    if not found:
        found = [
            each for each in _linear_layers(model)[-1:] if each.out_features >= _WIDER * each.in_features
        ]
    return list(dict.fromkeys(found))


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    """A subclass with a forward of its own, such as a quantized layer, is no plain product."""
    layers = (each for each in unwrapped(module).modules() if isinstance(each, nn.Linear))
    return [each for each in layers if type(each).forward is nn.Linear.forward]


def _widest_in(head: object) -> list[nn.Linear]:
    if not isinstance(head, nn.Module):
        return []
    width = max((getattr(each, "out_features", 0) for each in head.modules()), default=0)
    return [each for each in _linear_layers(head) if each.out_features == width]
