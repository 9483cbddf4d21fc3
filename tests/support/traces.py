"""What a user's hook can see, in a form that compares exactly."""

import torch


def seen(value):
    if isinstance(value, torch.Tensor):
        value = value.to_local() if hasattr(value, "to_local") else value
        return tuple(value.shape), value.requires_grad, float(value.detach().double().sum())
    if isinstance(value, dict):
        return {key: seen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [seen(item) for item in value]
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def model_state(model, optimizers):
    """This rank's gradients, the modes and the random state."""
    # FSDP2 swaps what the modules show as their parameters, so ask a plain optimizer if there is one.
    groups = [g for o in optimizers if type(o).__module__.startswith("torch") for g in o.param_groups]
    parameters = [p for group in groups for p in group["params"]] or model.parameters()
    gradients = [seen(parameter.grad) for parameter in parameters]
    modes = [module.training for module in model.modules()]
    return gradients, modes, torch.is_grad_enabled(), seen(torch.get_rng_state())


def record_module_hooks(net, trace):
    for name, module in net.named_modules():
        module.register_forward_pre_hook(lambda _, inputs, name=name: trace.append((name, seen(inputs))))
        module.register_forward_hook(lambda _, __, output, name=name: trace.append((name, seen(output))))


def assert_same_trace(guarded, bare):
    assert len(bare) > 20
    for place, (ours, theirs) in enumerate(zip(guarded, bare, strict=False)):
        differing = [pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1]]
        assert ours == theirs, f"entry {place}, {theirs[0]}: {differing}"
    assert len(guarded) == len(bare)
