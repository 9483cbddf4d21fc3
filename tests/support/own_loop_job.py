"""A script that knows nothing of keepstep. `python -m support.own_loop_job CASE` is one rank of it.

The tests find a line by the comment at its end.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

if os.environ.get("TEST_DEVICE") == "simulated":
    import support.simcuda  # noqa: F401

import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group, init_process_group

IS_SIMULATED = os.environ.get("TEST_DEVICE") == "simulated"


def join(**options):
    if not IS_SIMULATED:
        init_process_group("gloo", **options)
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["RANK"]))
    torch.cuda.set_device(device)
    init_process_group("nccl", **options)
    return device


def train(device, steps=4, before_step=lambda step: None):
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 4).to(device)
    model = torch.nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        before_step(step)
        loss = model(torch.full((2, 4), dist.get_rank() + 1.0, device=device)).square().mean()
        loss.backward(), optimizer.step(), optimizer.zero_grad(), net.weight.sum().item()  # trains
    # With or without keepstep, a process may abort if it exits while gloo's thread still holds a tensor.
    time.sleep(0.3)
    return net.weight.tolist()


def on_rank(rank, action):
    def before_step(step):
        if (dist.get_rank(), step) == (rank, 2):
            action()

    return before_step


def explode():
    torch.ones(2, 3) @ torch.nn.Linear(5, 5)(torch.ones(3))  # explodes


def die():
    time.sleep(1.5), os.kill(os.getpid(), signal.SIGKILL)  # dies


def healthy():
    print("weights", train(join()))
    destroy_process_group()


def twice():
    for name in ("first", "second"):
        rank = int(os.environ["RANK"])
        store = Path(name).absolute().as_uri()
        train(join(init_method=store, rank=rank, world_size=int(os.environ["WORLD_SIZE"])))
        destroy_process_group()
    print("finished")


def one_goes_on_alone(rank, way):
    train(join())
    if dist.get_rank() == int(rank):
        time.sleep(3)
        print("finished")
    elif way == "os._exit":
        os._exit(0)
    elif way == "destroy":
        destroy_process_group()


def one_outlives_a_killed_peer():
    train(join())
    if dist.get_rank() == 1:
        die()
    time.sleep(5)
    print("finished")


def all_leave_in_a_handler():
    try:
        train(join())
        raise StopIteration
    except StopIteration:
        destroy_process_group()
    print("finished")


def deadlock(steps):
    device = join()
    for _ in range(int(steps)):
        dist.all_reduce(torch.ones(1, device=device))
    train(device, before_step=on_rank(0, dist.barrier))


def exception(rank):
    train(join(), before_step=on_rank(int(rank), explode))


def exception_before_destroy():
    try:
        exception(1)
    finally:
        destroy_process_group()


def exception_before_barrier():
    try:
        exception(1)
    finally:
        dist.barrier()  # cleans up


def death(rank):
    train(join(), before_step=on_rank(int(rank), die))


def fewer_steps(rank):
    device = join()
    train(device, steps=4 - (dist.get_rank() == int(rank)))
    destroy_process_group()  # leaves


def one_collective_more():
    device = join()
    train(device)
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1, device=device))
    destroy_process_group()  # leaves ahead


def caught_fewer_steps():
    try:
        fewer_steps(1)
    except RuntimeError:
        print("caught")
    sys.exit(1)


def _spawned(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    fewer_steps(1)


def spawning():
    torch.multiprocessing.spawn(_spawned, nprocs=2)


def around_guarded():
    from keepstep.loop import Guarded

    device = join()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
    for _ in range(2):
        with Guarded(model, torch.optim.SGD(model.parameters(), 0.1)) as guarded:
            guarded.backward(lambda x: model(x).sum(), torch.ones(2, 4, device=device))
            guarded.step()
    print("threads", sum(thread.name == "keepstep-watch" for thread in threading.enumerate()))
    train(device, before_step=on_rank(0, dist.barrier))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
