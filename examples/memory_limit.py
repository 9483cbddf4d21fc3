"""Gives this process little memory, so that the real allocator fails. Linux only."""

import contextlib
import ctypes
import gc
import resource
from pathlib import Path

import torch

_M_MMAP_THRESHOLD = -3


def data_size():
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0])


def return_large_blocks():
    """Has glibc unmap large blocks when they are freed, so that the process's size tracks its tensors."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**18)


def _fill_free_heap():
    """Free blocks that the process already owns would be room beyond the limit."""
    blocks, size = [], data_size()
    while data_size() <= size:
        blocks.append(torch.UntypedStorage(2**20))
    return blocks


@contextlib.contextmanager
def headroom(megabytes, device="cpu"):
    """Allows this much more than is in use."""
    gc.collect()  # Garbage that is collected later would be room beyond the limit.
    if torch.device(device).type == "cuda":
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved(device) + megabytes * 2**20
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info(device)[1], device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0, device)
        return
    return_large_blocks()
    before, filling = resource.getrlimit(resource.RLIMIT_DATA), _fill_free_heap()
    resource.setrlimit(resource.RLIMIT_DATA, (data_size() + megabytes * 2**20, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
        filling.clear()
