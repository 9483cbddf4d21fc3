"""Fills a model and its ZeRO optimizer from whole values, matched by name. No collective."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from keepstep._engines.zero_state import ZeroState, shape_of, write_weights
from keepstep._errors import CheckpointError
from keepstep._guards.elastic_resume.shards import WEIGHTS, Shards
from keepstep._guards.elastic_resume.universal import Read
from keepstep._report import listing, warn


def _aliases(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def _range_of(values: Tensor, start: int, stop: int) -> Tensor:
    return values.reshape(-1)[start:stop]


def restore_model(
    model: nn.Module,
    whole: Mapping[str, Any],
    sharded: Mapping[str, torch.Size],
    read: Read | None,
    strict: bool,
) -> None:
    """A parameter comes from `read` if `sharded` has one of its names, and otherwise from `whole`."""
    aliases, missing = _aliases(model), []
    sources: list[tuple[nn.Parameter, Callable[[int, int], Tensor]]] = []
    for parameter, names in aliases.items():
        # Under ZeRO-3, `whole` has an empty tensor for each parameter.
        in_whole = [n for n in names if n in whole and (whole[n].numel() or not shape_of(parameter).numel())]
        name = next(iter([name for name in names if name in sharded] + in_whole), None)
        if name is None:
            missing.append(names[0])
            continue
        shape = torch.Size(sharded[name]) if name in sharded else whole[name].shape
        if shape != shape_of(parameter):
            raise CheckpointError(
                f"{name} is {tuple(shape)} in the checkpoint, but {tuple(shape_of(parameter))} in the model."
            )
        sources.append(
            (
                parameter,
                partial(read, name, WEIGHTS) if read and name in sharded else partial(_range_of, whole[name]),
            )
        )
    known = {name for names in aliases.values() for name in names}
    report = model.load_state_dict(
        {key: value for key, value in whole.items() if key not in known}, strict=False
    )
    missing += [key for key in report.missing_keys if key not in known]
    unexpected = list(
        dict.fromkeys([*report.unexpected_keys, *(name for name in sharded if name not in known)])
    )
    problems = [
        f"{kind} keys: {listing(keys)}."
        for kind, keys in (("Missing", missing), ("Unexpected", unexpected))
        if keys
    ]
    if problems and strict:
        raise CheckpointError(
            f"{' '.join(problems)} To load the rest, set strict_loading = False on the module."
        )
    if problems:
        warn(f"ElasticResume: {' '.join(problems)}")
    for parameter, source in sources:
        write_weights(parameter, source)


@torch.no_grad()
def restore_optimizer(model: nn.Module, target: ZeroState, shards: Shards, read: Read) -> None:
    names = {
        p: next((name for name in known if name in shards.trained), known[0])
        for p, known in _aliases(model).items()
    }
    flats, states, settings = list(target.flats()), {}, dict[int, Any]()
    trained = {names[parameter] for _, _, parameters, _ in flats for parameter in parameters}
    if differing := sorted(trained ^ (shards.trained.keys() - shards.removed)):
        raise CheckpointError(
            f"These are trained in only one of the checkpoint and the model: {listing(differing)}."
        )
    for index, (flat, group, parameters, fragments) in enumerate(flats):
        if not parameters:
            continue
        saved_groups = [shards.group_of(names[parameter]) for parameter in parameters]
        if any(saved is not settings.setdefault(group, saved_groups[0]) for saved in saved_groups):
            raise CheckpointError(
                f"Parameter group {group} mixes parameters that were in different groups when saved."
            )
        elementwise, shared = shards.states(names[parameters[0]])
        tensors = {state: torch.zeros_like(flat) for state in elementwise}
        for parameter, start, stop, offset in fragments:
            for state, tensor in {WEIGHTS: flat.data, **tensors}.items():
                tensor[offset : offset + stop - start].copy_(read(names[parameter], state, start, stop))
        if tensors or shared:
            states[index] = copy.deepcopy(shared) | tensors
    target.load_optimizer(states, copy.deepcopy(settings), shards.loss_scale())
