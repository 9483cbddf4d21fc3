"""Tells kinds of exceptions apart, and describes one rank's exception so that every rank can raise it."""

import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from keepstep._errors import COMMON_ERRORS, KeepStepError, RankFailedError
from keepstep._frames import raising_line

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
_LOST_PEER = re.compile(
    r"gloo[/\\]transport|pair closure|Connection (closed|reset) by peer|NCCL communicator"
)


def is_out_of_memory(error: BaseException | None, certainly: bool = False) -> bool:
    """Whether using less memory may cure the error. With `certainly`, cuDNN's ambiguous errors do not count.

    It is false for keepstep's own verdict that no remedy is left, and for NCCL's own allocations, whose
    failure leaves a group unusable.
    """
    if isinstance(error, KeepStepError | dist.DistError) or hasattr(error, "_is_final"):
        return False
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    if _OUT_OF_MEMORY.search(str(error)):
        return True
    return not certainly and _PERHAPS_OUT_OF_MEMORY.search(str(error)) is not None


def as_final(error: BaseException) -> BaseException:
    """Marks an ambiguous error that no remedy has cured, so that it is raised like any other from now on."""
    vars(error)["_is_final"] = True
    return error


@contextmanager
def unless_out_of_memory() -> Iterator[None]:
    """Surrounds work that the job can do without, and skips the rest of it if memory runs out."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error, certainly=True):
            raise


def is_lost_peer(error: BaseException) -> bool:
    """Whether the transport has failed, which is the effect of a fault elsewhere."""
    if isinstance(error, KeepStepError) or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, dist.DistError) or _LOST_PEER.search(str(error)) is not None


def is_timeout(error: BaseException) -> bool:
    return is_lost_peer(error) and "Timed out" in str(error)


def lost_rank_error(who: str) -> RankFailedError:
    """Makes the error for a missing peer. The user sees it only if that peer's failure is never found."""
    error = RankFailedError(f"{who} was lost while the others were abandoning a step.")
    vars(error)["_is_lost_rank"] = True
    return error


def is_lost_rank_error(error: BaseException) -> bool:
    return "_is_lost_rank" in vars(error)


def release_frames(error: BaseException | None) -> None:
    """Drops the tracebacks of an error and its causes, and keeps their text as notes.

    A traceback keeps activations alive even with its frames cleared, because their closures hold the inputs.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        if text:
            # Python 3.10 has no `add_note`.
            vars(error).setdefault("__notes__", []).append(f"It was raised at:\n{text}")
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__context__ if error.__cause__ is None else error.__cause__


def drop_queued_backward() -> None:
    """Runs an empty backward. A failed one leaves its ready nodes, and so its graph, queued until then."""
    with torch.enable_grad():
        torch.zeros((), device="cpu", requires_grad=True).clone().backward()


class Failure(NamedTuple):
    """An exception as plain text, which other ranks can be sent even if the exception cannot be pickled."""

    module: str
    kind: str  # This is the qualified name of the exception's class in that module.
    message: str

    @classmethod
    def of(cls, error: BaseException, rank: int | None = None) -> "Failure":
        """With a `rank`, the message tells who raised the error and where, unless it speaks for all ranks."""
        kind = getattr(error, "_original_kind", type(error))
        message = str(error)
        if rank is not None and not isinstance(error, (RankFailedError, *COMMON_ERRORS)):
            message = f"rank {rank} raised {kind.__name__}: {message}"
            frames = traceback.extract_tb(error.__traceback__)
            if frames:
                place = f"{frames[-1].filename}:{frames[-1].lineno}"
                users_line = raising_line(error)
                if users_line not in ("", place):
                    place += f", called from {users_line}"
                message += f"\n(at {place})"
        return cls(kind.__module__, kind.__qualname__, message)

    def exception(self, original: BaseException | None = None) -> BaseException:
        """A RankFailedError that the user's `except` clause for the original type also catches.

        The rank that has failed passes the `original`, whose attributes are then kept.
        """
        if original is None:
            return _build(self._find_class(), self.message)
        error = _build(type(original), self.message)
        vars(error).update(vars(original))
        error.__cause__ = original
        return error

    def _find_class(self) -> object:
        """Gives None if this rank has not imported the class, or if it is local to a function."""
        found: object = sys.modules.get(self.module)
        for name in self.kind.split("."):
            found = getattr(found, name, None)
        return found


def _build(kind: object, message: str) -> BaseException:
    """Makes an exception that is both a RankFailedError and a `kind`, as far as `kind` allows."""
    if not isinstance(kind, type) or not issubclass(kind, Exception):
        return RankFailedError(message)
    if kind in COMMON_ERRORS:
        return kind(message)
    if issubclass(RankFailedError, kind):
        return RankFailedError(message)

    bases: tuple[type[Exception], ...] = (RankFailedError, kind)
    if issubclass(kind, RankFailedError):
        bases = (kind,)
    attributes = {
        "__module__": kind.__module__,
        "__str__": lambda _: message,
        "__reduce__": lambda _: (_build, (kind, message)),
        "_original_kind": kind,
    }
    try:
        both: type[Exception] = type(kind.__name__, bases, attributes)
        error = both.__new__(both)  # The constructor of `kind` may want other arguments.
    except TypeError:
        return RankFailedError(message)
    error.args = (message,)
    return error
