"""The texts are those of torch's error macros and Triton's launcher, around the names in NVIDIA's headers."""

import pytest
import torch.distributed as dist

from keepstep.loop import Guarded
from support import engines, ranks, toy

UNSUPPORTED = (
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input."
)
OUT_OF_MEMORY = [
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuFFT error: CUFFT_ALLOC_FAILED",
    "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
    "Triton Error [CUDA]: out of memory",
    UNSUPPORTED,
    "GET was unable to find an engine to execute this computation",
    "FIND was unable to find an engine to execute this computation after trying 3 plans.",
]
OTHERS = [
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
    RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED_SHAPE"),
    RuntimeError("out of resource: shared memory, Required: 131072, Hardware limit: 101376."),
    dist.DistBackendError("NCCL error: unhandled cuda error. Last error: CUDA error: out of memory"),
]


def train(net, engine="single"):
    model, optimizer = (net, toy.sgd(net.parameters())) if engine == "single" else engines.wrap(engine, net)
    with Guarded(model, optimizer) as guarded:
        net.blocks[0].fault.now = 0
        guarded.backward(lambda x: toy.error(model(x), x), toy.batch(0))
        guarded.step()
    return engines.full_weights(model)


@pytest.mark.parametrize("text", OUT_OF_MEMORY)
def test_a_librarys_failure_to_allocate_is_recovered(text):
    fault = toy.Fault("forward", ranks=(0,), error=RuntimeError, message=text)
    toy.assert_same([train(toy.Net(fault))], toy.reference(1, world=1))
    assert fault.fired


@pytest.mark.parametrize("error", OTHERS)
def test_other_errors_are_not_retried(error):
    with pytest.raises(type(error)) as caught:
        train(toy.Net(toy.Fault("forward", ranks=(0,), error=lambda _: error)))
    assert caught.value is error


def test_an_ambiguous_error_that_no_remedy_cures_is_raised_as_itself():
    def fail(*_):
        if ranks.rank() == 1:
            raise RuntimeError(UNSUPPORTED)

    def case():
        (net := toy.Net()).head.register_forward_hook(fail)
        train(net, "ddp")

    for error in ranks.errors(case):
        assert error.startswith(f"RuntimeError: rank 1 raised RuntimeError: {UNSUPPORTED}"), error
        assert "memory" not in error
