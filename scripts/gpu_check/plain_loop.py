"""A case under `Guarded`."""

from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import wrapping
from cases import STEPS_BEFORE_SAVING
from faulty_net import Block, autocast, error, loader, make_optimizer
from keepstep.loop import Guarded


def fit(net, engine, placement, device, is_resumed):
    case = net.case
    model, optimizer = wrapping.wrap(engine, net, Block, device, partial(make_optimizer, case))
    if engine == "fsdp1":
        scaler = ShardedGradScaler(device.type, enabled=case.scales_loss)
    else:
        scaler = torch.amp.GradScaler(device.type, enabled=case.scales_loss)

    def compute_loss(x):
        with autocast(case, device):
            return scaler.scale(error(model(x), x))

    with Guarded(model, optimizer, **case.keepstep_options()) as guarded:
        if is_resumed:
            load(model, optimizer, guarded)
        for batch in guarded.batches(loader(), epoch=0):
            net.before_step(device)
            guarded.backward(compute_loss, batch["x"].to(device))
            if case.scales_loss:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            else:
                guarded.step()
            net.after_step(device)
            if case.resumes and net.step == STEPS_BEFORE_SAVING:
                save(model, optimizer, guarded)
    return wrapping.full_weights(model)


def save(model, optimizer, guarded):
    if optimizer is model:
        model.save_checkpoint("saved")
    else:
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id="saved")
    place = guarded.state_dict()
    if torch.distributed.get_rank() == 0:
        torch.save(place, "saved/keepstep.pt")


def load(model, optimizer, guarded):
    if optimizer is model:
        model.load_checkpoint("saved")
    else:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id="saved")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    guarded.load_state_dict(torch.load("saved/keepstep.pt"))
