"""A plain PyTorch loop with FSDP2. Each rank drops layers at random.

torchrun --standalone --nproc-per-node 2 examples/plain_loop.py
"""

import os
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from keepstep.loop import Guarded


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(6))

    def forward(self, x):
        for layer in self.layers:
            if random.random() >= 0.2:
                x = x + 0.2 * layer(x).tanh()
        return x


if __name__ == "__main__":
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
    else:
        device = torch.device("cpu")
        dist.init_process_group("gloo")

    torch.manual_seed(0)
    model = Net().to(device)
    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    torch.manual_seed(dist.get_rank())

    with Guarded(model, optimizer) as guarded:
        for step in range(21):
            loss = guarded.backward(lambda x: model(x).square().mean(), torch.randn(32, 16, device=device))
            guarded.step()
            if step % 10 == 0 and dist.get_rank() == 0:
                print(f"step {step}: loss {loss:.3f}")
    dist.destroy_process_group()
