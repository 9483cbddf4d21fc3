"""Runs ruff, mypy and pytest in each environment, and pytest on the simulated CUDA device.

Unknown arguments go to pytest.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from environments import prepare, run

# Each package is type-checked once, where its framework is installed.
MYPY = {
    "current": ["-p", "keepstep", "-p", "keepstep_lightning", "-p", "keepstep_transformers"],
    "composer": ["-p", "keepstep_composer", "--follow-imports=silent"],
}


class TestRun(NamedTuple):
    environment: str
    device: str
    options: tuple[str, ...] = ("--environment=current",)


# The simulated device needs a CPU build of torch, and Composer's is a CUDA build.
TEST_RUNS = {
    "current": TestRun("current", "cpu"),
    "simulated": TestRun("current", "simulated"),
    "composer": TestRun("composer", "cpu", ("--environment=composer",)),
    "oldest": TestRun("oldest", "cpu", ("--environment=current", "--oldest")),
    "newest": TestRun("newest", "cpu"),
}
IN_CI = ["current", "simulated", "composer", "oldest"]
# One test's ranks often wait for each other, so two tests at a time keep two cores busy. Small chunks
# keep the slow tests at the end from all going to one worker.
IN_PARALLEL = ["--numprocesses=2", "--maxschedchunk=8"]


def lint(name: str, python: Path) -> list[tuple[str, subprocess.CompletedProcess]]:
    commands = [["ruff", "check"], ["ruff", "format", "--check"]]
    commands += [["mypy", f"--cache-dir=.mypy_cache/{name}", *MYPY[name]]] if name in MYPY else []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [(f"{name}: {' '.join(command)}", run(python, "-m", *command, **pipes)) for command in commands]


def build_simulated_device(python: Path) -> None:
    """This only saves time. If it fails, the tests try again and say why."""
    run(python, "tests/support/simcuda/_build.py", capture_output=True)


def passes_pytest(name: str, python: Path, arguments: list[str]) -> bool:
    print(f"== {name}: pytest", flush=True)
    test_run = TEST_RUNS[name]
    command = ["-m", "pytest", "-q", *test_run.options, *IN_PARALLEL, *arguments]
    return run(python, *command, device=test_run.device).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(TEST_RUNS), help="make one run; `newest` runs only so")
    options, for_pytest = parser.parse_known_args()
    names = IN_CI
    if options.only:
        names = [options.only]
    environments = dict.fromkeys(TEST_RUNS[name].environment for name in names)

    failed = []
    # The tests often wait, so all else runs beside them. On Linux, `nice` lowers only this thread's priority.
    with ThreadPoolExecutor(1, initializer=os.nice, initargs=(19,)) as background:
        interpreters = {each: background.submit(prepare, each) for each in environments}
        if "simulated" in names:
            background.submit(lambda: build_simulated_device(interpreters["current"].result()))
        lints = [
            background.submit(lambda e: lint(e, interpreters[e].result()), each) for each in environments
        ]
        for name in names:
            python = interpreters[TEST_RUNS[name].environment].result()
            if not passes_pytest(name, python, for_pytest):
                failed.append(f"{name}: pytest")
    for future in lints:
        for label, result in future.result():
            print(f"== {label}\n{result.stdout}", end="")
            if result.returncode:
                failed.append(label)
    if failed:
        sys.exit("Failed:\n  " + "\n  ".join(failed))


if __name__ == "__main__":
    main()
