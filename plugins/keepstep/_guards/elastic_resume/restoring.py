"""Fills a model and its ZeRO optimizer from whole values, matched by name. It issues no collective."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from keepstep._engines import shape_of
from keepstep._engines.zero.state import Flat, Reader, ZeroState, write_weights
from keepstep._errors import CheckpointError
from keepstep._guards.elastic_resume.shards import WEIGHTS, Shards
from keepstep._report import listing, warn


def restore_model(
    model: nn.Module,
    whole: Mapping[str, Tensor],
    shards: Shards | None,
    strict: bool,
    needs_frozen: bool = True,
) -> None:
    """A parameter comes from `shards` if they have one of its names, and otherwise from `whole`.

    No parameter is written until all have been matched, so a mismatch leaves the weights as they were.
    """
    aliases = _aliases(model)
    readers: dict[Tensor, Reader] = {}
    missing = []
    for parameter, names in aliases.items():
        reader = _reader_of(parameter, names, whole, shards)
        if reader is not None:
            readers[parameter] = reader
        elif needs_frozen or parameter.requires_grad:
            missing.append(names[0])

    # Buffers and extra state are never sharded, so torch can load them.
    known = {name for names in aliases.values() for name in names}
    others = {key: value for key, value in whole.items() if key not in known}
    report = model.load_state_dict(others, strict=False)
    missing += [key for key in report.missing_keys if key not in known]
    unexpected = list(report.unexpected_keys)
    if shards is not None:
        unexpected += [name for name in shards.shapes if name not in known and name not in unexpected]
    _report_keys(model, missing, unexpected, strict)

    for parameter, reader in readers.items():
        write_weights(parameter, reader)


def _aliases(model: nn.Module) -> dict[Tensor, list[str]]:
    """A tied parameter has several names, and a checkpoint may have any of them."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def _reader_of(
    parameter: Tensor, names: Sequence[str], whole: Mapping[str, Tensor], shards: Shards | None
) -> Reader | None:
    """Returns a reader of the parameter's saved values, or None if the checkpoint lacks them."""
    if shards is not None:
        for name in names:
            if name in shards.shapes:
                _check_shape(name, shards.shapes[name], parameter)
                return partial(shards.read, name, WEIGHTS)
    is_empty = not shape_of(parameter).numel()
    for name in names:
        # Under ZeRO-3, `whole` has an empty tensor for each parameter.
        if name in whole and (whole[name].numel() or is_empty):
            _check_shape(name, whole[name].shape, parameter)
            return partial(_read_range, whole[name])
    return None


def _read_range(values: Tensor, start: int, stop: int) -> Tensor:
    return values.reshape(-1)[start:stop]


def _check_shape(name: str, saved: Sequence[int], parameter: Tensor) -> None:
    expected = tuple(shape_of(parameter))
    if tuple(saved) != expected:
        raise CheckpointError(f"{name} is {tuple(saved)} in the checkpoint, but {expected} in the model.")


def _report_keys(model: nn.Module, missing: Sequence[str], unexpected: Sequence[str], strict: bool) -> None:
    """Raises if the keys do not match and the load is `strict`, and otherwise warns."""
    sentences = []
    if missing:
        sentences.append(f"Missing keys: {listing(missing)}.")
    if unexpected:
        sentences.append(f"Unexpected keys: {listing(unexpected)}.")
    if not sentences:
        return
    if not strict:
        warn(f"ElasticResume: {' '.join(sentences)}")
        return
    if hasattr(model, "strict_loading"):  # It is a LightningModule.
        sentences.append("To load the rest, set strict_loading = False on the module.")
    raise CheckpointError(" ".join(sentences))


@torch.no_grad()
def restore_optimizer(model: nn.Module, target: ZeroState, shards: Shards) -> None:
    """Fills the optimizer's copy of the weights, its states, its groups' settings and its loss scale."""
    names = {parameter: _trained_name(aliases, shards) for parameter, aliases in _aliases(model).items()}
    flats = target.flats()
    trained = {names[parameter] for flat in flats for parameter in flat.parameters}
    differing = sorted(trained ^ (shards.trained.keys() - shards.removed))
    if differing:
        listed = listing(differing)
        raise CheckpointError(f"These are trained in only one of the checkpoint and the model: {listed}.")

    states = {}
    settings: dict[int, dict[str, object]] = {}
    for index, flat in enumerate(flats):
        if not flat.parameters:
            continue
        # A group has one learning rate, so all of its parameters must come from one saved group.
        for parameter in flat.parameters:
            saved_group = shards.group_of(names[parameter])
            if settings.setdefault(flat.group, saved_group) is not saved_group:
                problem = "mixes parameters from different saved groups"
                raise CheckpointError(f"Parameter group {flat.group} {problem}.")
        state = _restore_flat(flat, names, shards)
        if state:
            states[index] = state
    target.load_optimizer(states, copy.deepcopy(settings), shards.loss_scale())


def _trained_name(aliases: Sequence[str], shards: Shards) -> str:
    """DeepSpeed has saved the states of a tied parameter under only one of its names."""
    return next((name for name in aliases if name in shards.trained), aliases[0])


def _restore_flat(flat: Flat, names: Mapping[Tensor, str], shards: Shards) -> dict[str, object]:
    """Writes the weights of a flat tensor, and returns the optimizer's state for it."""
    elementwise, shared = shards.states(names[flat.parameters[0]])
    tensors = {state: torch.zeros_like(flat.weights) for state in elementwise}
    targets = {WEIGHTS: flat.weights.data, **tensors}
    for parameter, start, stop, offset in flat.fragments:
        for state, tensor in targets.items():
            tensor[offset : offset + stop - start].copy_(shards.read(names[parameter], state, start, stop))
    return {**copy.deepcopy(shared), **tensors}  # Without the copy, the file would stay mapped.
