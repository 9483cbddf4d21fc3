"""The oracle: one unsharded, unbroken process without keepstep, which trains on every rank's batches."""

import torch
from torch.nn.utils import parameters_to_vector

from cases import FAULTY_STEP, STEPS, Case
from faulty_net import FaultyNet, autocast, batch, error, generator_of, make_optimizer


def distance_from_reference(weights, case, world, device):
    """Returns the distance as a share of the reference's whole update."""
    # The reference skips the same layers and drops the same units, but has all the memory that it needs.
    net = FaultyNet(
        Case(remedy=case.remedy, skips_a_layer=case.skips_a_layer, dtype=case.dtype, dropout=case.dropout)
    )
    net.to(device)
    start = parameters_to_vector(net.parameters())
    _train(net, case, world, device)
    expected = parameters_to_vector(net.parameters())

    names = [name for name, _ in net.named_parameters()]
    assert weights.keys() == set(names), f"the job has ended with the parameters {list(weights)}"
    found = parameters_to_vector([weights[name].to(device) for name in names])
    return ((found - expected).norm() / (expected - start).norm()).item()


def _train(net, case, world, device):
    optimizer = make_optimizer(case, net.parameters(), is_reference=True)
    scaler = torch.amp.GradScaler(device.type, enabled=case.scales_loss)
    first_scale = scaler.get_scale()
    generator = generator_of(device)
    random_states = [generator.manual_seed(rank).get_state() for rank in range(world)]
    steps = STEPS
    if case.spoils_gradient:
        # Only DeepSpeed finishes such a job, by dropping every update from the faulty one on.
        steps = FAULTY_STEP
    for step in range(steps):
        for rank in range(world):
            net.step = step
            net.rank = rank
            x = batch(step, rank).to(device)
            generator.set_state(random_states[rank])
            with autocast(case, device):
                loss = error(net(x), x)
            random_states[rank] = generator.get_state()
            scaler.scale(loss / world).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    if case.scales_loss:
        assert scaler.get_scale() == first_scale / 2, "the reference has not overflowed exactly once"
