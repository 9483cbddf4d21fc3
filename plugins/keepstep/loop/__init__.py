"""keepstep in a loop of the user's own, be it plain PyTorch, accelerate or Lightning Fabric.

_guarded.py       `Guarded`, with all public methods
_host.py          the loop as the core sees it
_steps.py         one batch, with the user's function
_returned.py      the loss and the outputs in what that function returns
_updates.py       the optimizers' steps
_state.py         the form in which the state is stored
_framework.py     who runs backward and the optimizer's step. As it stands, it is plain PyTorch.
_accelerate.py    the same under accelerate; `_accelerate_state.py` follows `save_state` and `load_state`
_fabric.py        the same under Fabric; `_fabric_state.py` follows `save` and `load`
_loads.py         notes the checkpoints that a script loads before its `with Guarded` block
"""

from keepstep.loop import _accelerate_state, _fabric_state
from keepstep.loop._guarded import Guarded

__all__ = ["Guarded"]

# Scripts load a checkpoint before they make a `Guarded`, so only this import comes early enough to see it.
_accelerate_state.watch_loads()
_fabric_state.watch_loads()
