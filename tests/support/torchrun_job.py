"""Skipped layers and an out-of-memory error on the last rank. `torchrun -m support.torchrun_job FOLDER`"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from keepstep.loop import Guarded
from support import engines, ranks, routes, toy

if __name__ == "__main__":
    engines.join()
    ranks.take_place(dist.get_rank(), dist.get_world_size())
    last = ranks.world_size() - 1
    used_block = next(block for block in range(3) if routes.routed_batch(2, last)[0, block] > 0)
    fault = toy.Fault("backward", 2, used_block, (last,))
    model, optimizer = engines.wrap("fsdp2", routes.Skipping(fault), optimizer=routes.decaying_sgd)
    with Guarded(model, optimizer) as guarded:
        for fault.now in range(4):
            guarded.backward(lambda x: toy.error(model(x), x), routes.routed_batch(fault.now))
            guarded.step()
    torch.save(engines.full_weights(model), Path(sys.argv[1], f"weights{ranks.rank()}"))
    dist.destroy_process_group()
