"""Describes one rank's exception so that every rank can raise it."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from keepstep._errors import COMMON_ERRORS, KeepStepError, RankFailedError

_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP|XPU|MPS backend)( error:| driver error:)? out of memory|DefaultCPUAllocator|std::bad_alloc"
    r"|Triton Error \[(CUDA|HIP)\]:.* out of memory|CUDA_ERROR_OUT_OF_MEMORY|CUFFT_ALLOC_FAILED"
    r"|(CU|HIP)(BLAS|DNN|RAND|SOLVER|SPARSE)_STATUS_(INTERNAL_ERROR_(DEVICE|HOST)_)?ALLOC(ATION)?_FAILED"
)
# cuDNN and torch say this when no algorithm's workspace fits, and also of an input that none can handle.
_PERHAPS_OUT_OF_MEMORY = re.compile(
    r"cuDNN error: CUDNN_STATUS_NOT_SUPPORTED\."
    r"|(GET|FIND) was unable to find an engine to execute this computation"
    r"|Unable to find a valid cuDNN algorithm to run convolution"
)
_LOST_PEER = r"gloo[/\\]transport|pair closure|Connection (closed|reset) by peer|NCCL communicator"


def is_out_of_memory(error: BaseException | None, certainly: bool = False) -> bool:
    """Whether a smaller batch may help. False for keepstep's own verdict that it will not.

    False too for NCCL's own allocations, whose failure leaves a group unusable.
    """
    if isinstance(error, KeepStepError | dist.DistError) or hasattr(error, "_is_final"):
        return False
    text = str(error) if isinstance(error, RuntimeError) else ""
    is_certain = isinstance(error, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(text)
    return bool(is_certain) or (not certainly and bool(_PERHAPS_OUT_OF_MEMORY.search(text)))


def as_final(error: BaseException) -> BaseException:
    """For an error that may not be one of memory. With no remedy left, it is raised like any other."""
    vars(error)["_is_final"] = True
    return error


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """Around work that the job can do without."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error, certainly=True):
            raise


def is_lost_peer(error: BaseException) -> bool:
    """Whether the transport failed, which is the effect of a fault elsewhere."""
    if isinstance(error, KeepStepError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistError) or re.search(_LOST_PEER, str(error)) is not None


def is_timeout(error: BaseException) -> bool:
    return is_lost_peer(error) and "Timed out" in str(error)


def release_frames(error: BaseException | None) -> None:
    """A traceback keeps activations alive, even with its frames cleared: their closures hold the inputs.

    Its text stays, as a note on the error.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if frames := "".join(traceback.format_tb(error.__traceback__)).rstrip():
            vars(error).setdefault("__notes__", []).append(f"It was raised at:\n{frames}")
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def drop_queued_backward() -> None:
    """A failed backward leaves its ready nodes, and so its graph, queued on this thread until the next."""
    with torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).clone().backward()


class Failure(NamedTuple):
    module: str
    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException, rank: int | None = None) -> "Failure":
        """Without a rank, the message is one that speaks for all ranks."""
        kind, message = getattr(error, "_original_kind", type(error)), str(error)
        if rank is not None and not isinstance(error, (RankFailedError, *COMMON_ERRORS)):
            frames = traceback.extract_tb(error.__traceback__)
            where = f"\n(at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
            message = f"rank {rank} raised {kind.__name__}: {message}{where}"
        return cls(kind.__module__, kind.__qualname__, message)

    def exception(self, original: BaseException | None = None) -> BaseException:
        """A RankFailedError that the user's `except` clause for the original type also catches."""
        kind: Any = type(original) if original else sys.modules.get(self.module)
        for name in () if original else self.kind.split("."):
            kind = getattr(kind, name, None)
        error: BaseException = kind(self.message) if kind in COMMON_ERRORS else _build(kind, self.message)
        if original is not None:
            vars(error).update(vars(original))
            error.__cause__ = original
        return error


def _build(kind: Any, message: str) -> BaseException:
    if not (isinstance(kind, type) and issubclass(kind, Exception)) or issubclass(RankFailedError, kind):
        return RankFailedError(message)
    attributes = {
        "__module__": kind.__module__,
        "__str__": lambda _: message,
        "__reduce__": lambda _: (_build, (kind, message)),
        "_original_kind": kind,
    }
    try:
        bases = (kind,) if issubclass(kind, RankFailedError) else (RankFailedError, kind)
        both: Any = type(kind.__name__, bases, attributes)
        error: BaseException = both.__new__(both)  # its own constructor may want other arguments
    except TypeError:
        return RankFailedError(message)
    error.args = (message,)
    return error
