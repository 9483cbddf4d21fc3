"""Gives this process little memory, so that the real allocator fails. Linux only."""

import contextlib
import ctypes
import gc
import resource
from pathlib import Path

import torch

_M_MMAP_THRESHOLD = -3


def data_size():
    """Returns the bytes that count against RLIMIT_DATA."""
    status = Path("/proc/self/status").read_text()
    kilobytes = status.partition("VmData:")[2].split()[0]
    return 1024 * int(kilobytes)


def return_large_blocks():
    """Has glibc unmap large blocks when they are freed, so that the process's size tracks its tensors."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)


def _fill_free_heap():
    """Free blocks that the process already owns would be room beyond the limit."""
    blocks = []
    size = data_size()
    while data_size() <= size:
        blocks.append(torch.UntypedStorage(2**20))
    return blocks


@contextlib.contextmanager
def _headroom_on_a_gpu(size, device):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(device) + size
    _, total = torch.cuda.mem_get_info(device)
    torch.cuda.set_per_process_memory_fraction(allowed / total, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


@contextlib.contextmanager
def _headroom_on_the_host(size):
    return_large_blocks()
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    filling = _fill_free_heap()
    resource.setrlimit(resource.RLIMIT_DATA, (data_size() + size, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))
        filling.clear()


@contextlib.contextmanager
def headroom(megabytes, device="cpu"):
    """Allows this much more than is in use."""
    gc.collect()  # Garbage that is collected later would be room beyond the limit.
    if torch.device(device).type == "cuda":
        limit = _headroom_on_a_gpu(megabytes * 2**20, device)
    else:
        limit = _headroom_on_the_host(megabytes * 2**20)
    with limit:
        yield
