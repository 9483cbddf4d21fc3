"""Stand-ins for the functions that `torch.cuda` expects a CUDA build to bind."""

import ctypes
from types import SimpleNamespace

import torch

from support.simcuda._native import native
from support.simcuda._streams import Event, Stream

NO_DEVICE = -1
NCCL_VERSION = (2, 28, 0)
PROPERTIES = SimpleNamespace(
    name="Simulated CUDA device",
    major=9,
    minor=0,
    total_memory=native.TOTAL_MEMORY,
    multi_processor_count=1,
)


def install() -> None:
    _install_devices()
    _install_streams()
    _install_memory()
    _install_libraries()


def _install_devices() -> None:
    def make_generators():
        indices = range(native.device_count())
        torch.cuda.default_generators = tuple(native.default_generator(index) for index in indices)

    def exchange_device(index):
        if index < 0:
            return NO_DEVICE
        before = native.current_device()
        native.set_device(index)
        return before

    torch._C._cuda_init = make_generators
    torch._C._cuda_getDeviceCount = native.device_count
    torch._C._cuda_getDevice = native.current_device
    torch._C._cuda_setDevice = native.set_device
    torch._C._cuda_getArchFlags = lambda: None
    torch.cuda._exchange_device = exchange_device
    torch.cuda._maybe_exchange_device = exchange_device
    torch.cuda._get_device_properties = lambda index: PROPERTIES
    torch.cuda._device_count_nvml = lambda: NO_DEVICE  # torch then asks `_cuda_getDeviceCount`
    torch.cuda.is_bf16_supported = lambda including_emulation=True: True


def _install_streams() -> None:
    def current_stream(index):
        stream = torch.accelerator.current_stream(index)
        return stream.stream_id, stream.device_index, stream.device_type

    def default_stream(index):
        return 0, index, int(torch._C._autograd.DeviceType.CUDA)

    torch._C._cuda_getCurrentStream = current_stream
    torch._C._cuda_getDefaultStream = default_stream
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch._C._cuda_setStream = lambda **ids: torch.accelerator.set_stream(torch.Stream(**ids))
    torch._C._cuda_synchronize = lambda: native.wait("device")
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    for module in (torch.cuda, torch.cuda.streams):
        module.Stream = Stream
        module.Event = Event


def _install_memory() -> None:
    def memory_stats(index):
        # Nothing is cached, so what is reserved is what is allocated.
        statistics = native.statistics()
        in_use = {"all": {"current": statistics["allocated"], "peak": statistics["peak"]}}
        return {
            "allocated_bytes": in_use,
            "reserved_bytes": in_use,
            "active_bytes": in_use,
            "num_alloc_retries": statistics["failures"],
            "num_ooms": statistics["failures"],
        }

    def free_and_total(index):
        return native.TOTAL_MEMORY - native.statistics()["allocated"], native.TOTAL_MEMORY

    def set_fraction(fraction, index):
        native.set_limit(int(fraction * native.TOTAL_MEMORY))

    torch._C._cuda_memoryStats = memory_stats
    torch._C._cuda_resetPeakMemoryStats = lambda index: native.reset_peaks()
    torch._C._cuda_setMemoryFraction = set_fraction
    torch._C._cuda_getMemoryFraction = lambda index: native.statistics()["limit"] / native.TOTAL_MEMORY
    torch._C._cuda_getAllocatorBackend = lambda: "native"
    torch._C._cuda_emptyCache = lambda: native.wait("cudaFree")
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch._C._cuda_ipc_collect = lambda: None
    torch.cuda._cudart = SimpleNamespace(cudaMemGetInfo=free_and_total)


def _install_libraries() -> None:
    load_library = ctypes.PyDLL

    def load_driver_or_library(name, *arguments, **options):
        """A function of a PyDLL keeps the GIL, which is how a test waits for the device with it held."""
        if name == "libcuda.so.1":
            return SimpleNamespace(cuCtxSynchronize=native.wait_holding_the_gil)
        return load_library(name, *arguments, **options)

    ctypes.PyDLL = load_driver_or_library
    torch.set_float32_matmul_precision = lambda precision: native.set_tf32(precision != "highest")
    torch.cuda.nccl.version = lambda: NCCL_VERSION
    torch.cuda.nvtx._nvtx = SimpleNamespace(
        rangePushA=lambda message: 0,
        rangePop=lambda: 0,
        markA=lambda message: 0,
    )
