"""Registers keepstep with ms-swift, for `--callbacks keepstep`.

ms-swift takes plugins by their path, so `--external_plugins` names a file that imports this module.
"""

from swift.callbacks import callbacks_map

from keepstep_transformers import KeepStep


def _callback(args: object, trainer: object) -> KeepStep:
    return KeepStep()


callbacks_map["keepstep"] = _callback
