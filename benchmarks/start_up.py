"""Measures how much later a Python process that trains nothing starts under `keepstep run`."""

import json
import os
import statistics
import subprocess
import sys
import time

ROUNDS = 100
PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"


def seconds_of(command, environment):
    start = time.perf_counter()
    subprocess.run(command, env=environment, check=True)
    return time.perf_counter() - start


def main():
    run = [sys.executable, "-m", "keepstep", "run"]
    empty = [sys.executable, "-c", "pass"]
    under_run = json.loads(subprocess.check_output([*run, sys.executable, "-c", PRINT_ENVIRONMENT]))
    cases = {
        "without keepstep": (empty, os.environ),
        "started by a command under keepstep run": (empty, under_run),
        "with keepstep run itself": ([*run, *empty], os.environ),
    }
    seconds = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, case in cases.items():
            seconds[name].append(seconds_of(*case))
    bare = statistics.median(seconds["without keepstep"])
    for name, samples in seconds.items():
        median = statistics.median(samples)
        print(f"{name}: {median * 1000:.1f} ms, ratio {median / bare:.2f}")


if __name__ == "__main__":
    main()
