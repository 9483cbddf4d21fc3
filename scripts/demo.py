"""Installs what the demo needs, then runs it."""

import sys

from environments import prepare, run

if __name__ == "__main__":
    sys.exit(run(prepare("current"), "examples/demo.py", *sys.argv[1:]).returncode)
