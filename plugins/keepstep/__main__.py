"""`python -m keepstep check` tells which guards will work with the installed libraries."""

import argparse
import sys

from keepstep._check import report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m keepstep", description=__doc__)
    parser.add_argument("command", choices=["check"])
    parser.parse_args()
    lines, all_work = report()
    print("\n".join(lines))
    return 0 if all_work else 1


if __name__ == "__main__":
    sys.exit(main())
