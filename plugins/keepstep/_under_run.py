"""How `keepstep run` tells a process that it has started it, and with which options."""

import json
import os
from collections.abc import Mapping
from urllib.parse import quote, unquote

# DeepSpeed's launcher takes the variables whose names begin with PYTHON to the other nodes.
_VARIABLE = "PYTHON_KEEPSTEP_RUN"


def run_variables(options: Mapping[str, object]) -> dict[str, str]:
    # Launchers paste variables into command lines, where JSON's quotes would not survive.
    return {_VARIABLE: quote(json.dumps(options))}


def is_under_run() -> bool:
    return bool(os.environ.get(_VARIABLE))


def options_of_run() -> dict[str, object]:
    """Returns those in the file of `keepstep run --config`, if there is one."""
    if not is_under_run():
        return {}
    options: dict[str, object] = json.loads(unquote(os.environ[_VARIABLE]))
    return options
