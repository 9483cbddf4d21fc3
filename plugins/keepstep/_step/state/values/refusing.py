"""Stops a redo that would need a value which cannot be put back."""

from typing import NoReturn

from torch.utils._pytree import tree_leaves

from keepstep._errors import BatchError


def refuse(problem: str, *_: object) -> NoReturn:
    """Further arguments are ignored, so that this can serve as a hook."""
    raise BatchError(
        f"Cannot redo the step: {problem}. Pass what the step needs in the batch, or keep it in the model."
    )


class Unreadable:
    """Stands where a tensor was that cannot be put back. A step may replace or drop it, but not read it.

    It is no tensor itself, so that saving the state around it does not count as reading it.
    """

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def _refuse(self, *_: object) -> NoReturn:
        refuse(self._problem)

    @classmethod
    def __torch_function__(
        cls, func: object, types: object, args: object = (), kwargs: object = None
    ) -> NoReturn:
        unreadable = next(each for each in tree_leaves((args, kwargs)) if type(each) is Unreadable)
        refuse(unreadable._problem)


# Python looks up operators on the class, so `__getattr__` alone would not see them.
_READS = (
    *("__getattr__", "__getitem__", "__iter__", "__len__", "__neg__", "__pow__", "__matmul__"),
    *("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__", "__truediv__", "__rtruediv__"),
)
for _name in _READS:
    setattr(Unreadable, _name, Unreadable._refuse)
