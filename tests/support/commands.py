"""Runs what a user would type after `python`, and returns its output. Fails unless it exits with 0."""

import logging
import os
import runpy
import subprocess
import sys

from support import ranks

DEADLINE = 600


def in_a_new_interpreter(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run([sys.executable, *arguments], timeout=DEADLINE, **pipes)
    assert result.returncode == 0, result.stdout[-4000:]
    return result.stdout


def as_main(*arguments):
    """Only on a rank. Returns the script's variables."""
    if arguments[0] == "-m":
        sys.argv = list(map(str, arguments[1:]))
        return runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    sys.argv = list(map(str, arguments))
    return runpy.run_path(sys.argv[0], run_name="__main__")


def in_a_fork(*arguments):
    """Saves the imports, which take most of a command's time."""
    environment = dict(os.environ)

    def command():
        os.environ.clear()  # it is no rank of a job
        os.environ.update(environment)
        logging.root.handlers.clear()  # pytest's would take the messages
        try:
            as_main(*arguments)
        except SystemExit as exit:
            if exit.code:
                raise

    (outcome,) = ranks.outcomes(command, 1, DEADLINE)
    assert outcome.status == "ok", outcome.output[-4000:]
    return outcome.output
