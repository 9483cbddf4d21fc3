"""keepstep as a plugin of axolotl. Its YAML file turns it on, and may give the options of `KeepStep`:

plugins:
  - keepstep_transformers.axolotl.KeepStepPlugin
keepstep:
  auto_microbatch: {weight: tokens}
"""

from collections.abc import Mapping
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel, field_validator

from keepstep._config import check_option_names
from keepstep_transformers import KeepStep

__all__ = ["KeepStepArgs", "KeepStepPlugin"]


def _callback(options: Mapping[str, Any] | None) -> KeepStep:
    if options is None:
        return KeepStep()
    check_option_names(options)
    return KeepStep(**options)


class KeepStepArgs(BaseModel):  # type: ignore[misc]
    """axolotl drops any key of its file that no such model declares."""

    keepstep: dict[str, Any] | None = None

    @field_validator("keepstep")  # type: ignore[untyped-decorator]
    @classmethod
    def _check_keepstep(cls, options: dict[str, Any] | None) -> dict[str, Any] | None:
        """A wrong option then stops the job before its model is loaded."""
        _callback(options)
        return options


class KeepStepPlugin(BasePlugin):  # type: ignore[misc]
    """Adds `KeepStep` to axolotl's trainer."""

    def get_input_args(self) -> str:
        return f"{__name__}.{KeepStepArgs.__name__}"

    def add_callbacks_pre_trainer(self, cfg: Mapping[str, Any], model: object) -> list[KeepStep]:
        return [_callback(cfg.get("keepstep"))]
