"""For `python -m keepstep check`."""

import importlib
import importlib.util

from keepstep_lightning._loops.stage import require_private_names


def probe() -> None:
    for package in filter(importlib.util.find_spec, ("lightning", "pytorch_lightning")):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        require_private_names(importlib.import_module(package).Trainer(accelerator="cpu", **quiet))
