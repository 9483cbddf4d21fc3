"""The `keepstep` command, which is also `python -m keepstep`."""

import argparse
import importlib
from pathlib import Path

from keepstep._base_errors import ConfigurationError
from keepstep._commands import run


def main() -> None:
    parser = argparse.ArgumentParser(prog="keepstep")
    commands = parser.add_subparsers(dest="name", required=True)
    commands.add_parser("check", help="tell which guards work with the installed libraries")
    running = commands.add_parser(
        "run",
        help="run a command with keepstep on",
        usage="keepstep run [--config FILE] COMMAND [ARGUMENT ...]",
        description="Runs a command with keepstep on in every Python process that it starts.",
        allow_abbrev=False,
    )
    running.add_argument("--config", metavar="FILE", type=Path, help="a TOML file of the guards' options")
    running.add_argument("command", nargs=argparse.REMAINDER, help="as you would type it without keepstep")
    arguments = parser.parse_args()

    if arguments.name == "check":
        # It imports torch, which `run` must not wait for.
        importlib.import_module("keepstep._commands.check").main()
        return
    command = arguments.command
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not command[0]:
        running.error("give a command, as in: keepstep run torchrun --nproc-per-node 8 train.py")
    try:
        run.main(command, arguments.config)
    except ConfigurationError as error:
        running.exit(2, f"keepstep run: {error}\n")


if __name__ == "__main__":
    main()
