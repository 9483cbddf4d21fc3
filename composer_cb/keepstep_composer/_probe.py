"""For `python -m keepstep check`."""

from composer import Trainer

from keepstep_composer._loops.stage import require_private_names
from keepstep_composer._upstream import probe_sync_hooks


def probe() -> None:
    require_private_names(Trainer)
    probe_sync_hooks()
