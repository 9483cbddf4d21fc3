"""The `keepstep` command, which is also `python -m keepstep`."""

import argparse
import importlib


def main() -> None:
    parser = argparse.ArgumentParser(prog="keepstep")
    parser.add_argument("command", choices=["check"])
    parser.parse_args()
    importlib.import_module("keepstep._commands.check").main()


if __name__ == "__main__":
    main()
