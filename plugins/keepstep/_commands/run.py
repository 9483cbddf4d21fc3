"""`keepstep run` becomes the command, in an environment that brings keepstep to each Python process."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from keepstep._commands import config_file
from keepstep._under_run import run_variables

SITE = Path(__file__).parent / "site"
# A shell exits with these.
_CANNOT_EXECUTE = 126
_NOT_FOUND = 127


def main(command: Sequence[str], config: Path | None) -> NoReturn:
    """The command takes this process's place, so signals and the exit status need no passing on."""
    options = {}
    if config is not None:
        options = config_file.read(config)
    environment = {**os.environ, **run_variables(options), "PYTHONPATH": _python_path()}

    # Python ignores these two as it starts, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except OSError as error:
        _explain(command[0], error)


def _python_path() -> str:
    inherited = os.environ.get("PYTHONPATH")
    if not inherited:
        # An empty entry would put the working directory on the path.
        return str(SITE)
    others = [entry for entry in inherited.split(os.pathsep) if entry != str(SITE)]
    return os.pathsep.join([str(SITE), *others])


def _explain(program: str, error: OSError) -> NoReturn:
    message = f"keepstep run: cannot run {program!r}: {error.strerror}."
    if program.endswith(".py"):
        message += f" For a script, write: keepstep run python {program}"
    elif "=" in program:
        message += f" Set a variable before the command: {program} keepstep run ..."
    print(message, file=sys.stderr)
    if isinstance(error, FileNotFoundError):
        sys.exit(_NOT_FOUND)
    sys.exit(_CANNOT_EXECUTE)
