"""Runs ruff, mypy and pytest in both environments. Unknown arguments go to pytest."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from environments import IN_CI, REQUIREMENTS, prepare, run

# Each package is type-checked once, where its framework is installed.
MYPY = {
    "current": ["-p", "keepstep", "-p", "keepstep_lightning", "-p", "keepstep_transformers"],
    "composer": ["-p", "keepstep_composer", "--follow-imports=silent"],
}


def lint(name: str, python: Path) -> list[tuple[str, subprocess.CompletedProcess]]:
    commands = [["ruff", "check"], ["ruff", "format", "--check"]]
    commands += [["mypy", f"--cache-dir=.mypy_cache/{name}", *MYPY[name]]] if name in MYPY else []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [(f"{name}: {' '.join(command)}", run(python, "-m", *command, **pipes)) for command in commands]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=list(REQUIREMENTS), help="use one environment; `newest` runs only so"
    )
    options, for_pytest = parser.parse_known_args()
    names, failed = [options.only] if options.only else IN_CI, []
    # The tests often wait, so all else runs beside them. On Linux, `nice` lowers only this thread's priority.
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(19,)) as background:
        interpreters = {name: background.submit(prepare, name) for name in names}
        lints = [background.submit(lambda name: lint(name, interpreters[name].result()), n) for n in names]
        for name in names:
            python, environment = interpreters[name].result(), name.replace("newest", "current")
            print(f"== {name}: pytest", flush=True)
            if run(python, "-m", "pytest", "-q", f"--environment={environment}", *for_pytest).returncode:
                failed.append(f"{name}: pytest")
    for label, result in (each for future in lints for each in future.result()):
        print(f"== {label}\n{result.stdout}", end="")
        failed += [label] if result.returncode else []
    if failed:
        sys.exit("Failed:\n  " + "\n  ".join(failed))


if __name__ == "__main__":
    main()
