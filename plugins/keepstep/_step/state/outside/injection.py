"""Tells an out-of-memory error that a test has raised from one that an allocator has."""

import dis
import traceback
from types import FrameType

from keepstep._distributed import is_out_of_memory
from keepstep._step.state.outside.reach import is_installed


def _is_users(frame: FrameType) -> bool:
    return not is_installed(frame.f_globals.get("__name__", ""))


def is_injected(error: BaseException) -> bool:
    """Returns whether it comes from a `raise` in the user's own code, and passes on no real failure."""
    earlier = error.__cause__
    if earlier is None:
        earlier = error.__context__
    if earlier and is_out_of_memory(earlier):
        return is_injected(earlier)
    last = error.__traceback__
    if last is None:
        return False
    while last.tb_next:
        last = last.tb_next
    # An allocator's error comes out of a call, so its last instruction is another one.
    operation = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]]
    return operation == "RAISE_VARARGS" and _is_users(last.tb_frame)


def names_behind(error: BaseException) -> set[object]:
    """Returns the variables, attributes and keys that the user's code names on the way to the error."""
    names: set[object] = set()
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if _is_users(frame):
            code = frame.f_code
            names.update(code.co_names, code.co_freevars)
            names.update(each for each in code.co_consts if isinstance(each, str))
    return names
