"""Fills a model and its ZeRO optimizer from whole values, matched by name. No collective."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._engines import shape_of
from keepstep._engines.zero.state import ZeroState, write_weights
from keepstep._errors import CheckpointError
from keepstep._guards.elastic_resume.shards import WEIGHTS, Shards
from keepstep._report import listing, warn


def _aliases(model: nn.Module) -> dict[Tensor, list[str]]:
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def restore_model(
    model: nn.Module, whole: Mapping[str, Any], shards: Shards | None, strict: bool, needs_frozen: bool = True
) -> None:
    """A parameter comes from `shards` if they have one of its names, and otherwise from `whole`."""
    aliases, missing, sharded = _aliases(model), [], shards.shapes if shards else {}
    sources: list[tuple[Tensor, Callable[[int, int], Tensor]]] = []
    for parameter, names in aliases.items():
        # Under ZeRO-3, `whole` has an empty tensor for each parameter.
        in_whole = [n for n in names if n in whole and (whole[n].numel() or not shape_of(parameter).numel())]
        name = next(iter([name for name in names if name in sharded] + in_whole), None)
        if name is None:
            missing += names[:1] * (needs_frozen or parameter.requires_grad)
            continue
        shape = torch.Size(sharded[name]) if name in sharded else whole[name].shape
        if shape != shape_of(parameter):
            sizes = f"{tuple(shape)} in the checkpoint, but {tuple(shape_of(parameter))} in the model"
            raise CheckpointError(f"{name} is {sizes}.")
        read = shards.read if shards and name in sharded else lambda n, _, a, b: whole[n].reshape(-1)[a:b]
        sources.append((parameter, partial(read, name, WEIGHTS)))
    known = {name for names in aliases.values() for name in names}
    report = model.load_state_dict({k: v for k, v in whole.items() if k not in known}, strict=False)
    missing += [key for key in report.missing_keys if key not in known]
    unexpected = list(dict.fromkeys([*report.unexpected_keys, *(n for n in sharded if n not in known)]))
    found = {"Missing": missing, "Unexpected": unexpected}
    problems = " ".join(f"{kind} keys: {listing(keys)}." for kind, keys in found.items() if keys)
    if problems and strict:
        is_lightning = hasattr(model, "strict_loading")
        advice = " To load the rest, set strict_loading = False on the module." * is_lightning
        raise CheckpointError(problems + advice)
    if problems:
        warn(f"ElasticResume: {problems}")
    for parameter, source in sources:
        write_weights(parameter, source)


@torch.no_grad()
def restore_optimizer(model: nn.Module, target: ZeroState, shards: Shards) -> None:
    names = {p: next((n for n in own if n in shards.trained), own[0]) for p, own in _aliases(model).items()}
    flats, states, settings = list(target.flats()), {}, dict[int, Any]()
    trained = {names[parameter] for _, _, parameters, _ in flats for parameter in parameters}
    if differing := sorted(trained ^ (shards.trained.keys() - shards.removed)):
        listed = listing(differing)
        raise CheckpointError(f"These are trained in only one of the checkpoint and the model: {listed}.")
    for index, (flat, group, parameters, fragments) in enumerate(flats):
        if not parameters:
            continue
        saved_groups = [shards.group_of(names[parameter]) for parameter in parameters]
        if any(saved is not settings.setdefault(group, saved_groups[0]) for saved in saved_groups):
            raise CheckpointError(f"Parameter group {group} mixes parameters from different saved groups.")
        elementwise, shared = shards.states(names[parameters[0]])
        tensors = {state: torch.zeros_like(flat) for state in elementwise}
        for name, (_, start, stop, offset) in ((names[each.parameter], each) for each in fragments):
            for state, tensor in {WEIGHTS: flat.data, **tensors}.items():
                tensor[offset : offset + stop - start].copy_(shards.read(name, state, start, stop))
        if tensors or shared:
            states[index] = copy.deepcopy(shared) | tensors
    target.load_optimizer(states, copy.deepcopy(settings), shards.loss_scale())
