"""Runs ruff, mypy and pytest in both environments. Unknown arguments go to pytest."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

from environments import IN_CI, REQUIREMENTS, prepare, run

# Each package is type-checked once, where its framework is installed.
MYPY = {
    "current": ["-p", "keepstep", "-p", "keepstep_lightning"],
    "composer": ["-p", "keepstep_composer", "--follow-imports=silent"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=list(REQUIREMENTS), help="use one environment; `newest` runs only so"
    )
    options, for_pytest = parser.parse_known_args()
    names = [options.only] if options.only else IN_CI
    with ThreadPoolExecutor() as pool:
        interpreters = list(pool.map(prepare, names))
    failed = []
    for name, python in zip(names, interpreters, strict=True):
        commands = [["ruff", "check"], ["ruff", "format", "--check"]]
        commands += [["mypy", f"--cache-dir=.mypy_cache/{name}", *MYPY[name]]] if name in MYPY else []
        commands += [["pytest", "-q", f"--environment={name.replace('newest', 'current')}", *for_pytest]]
        for command in commands:
            label = f"{name}: {' '.join(command)}"
            print(f"== {label}", flush=True)
            if run(python, "-m", *command):
                failed.append(label)
    if failed:
        sys.exit("Failed:\n  " + "\n  ".join(failed))


if __name__ == "__main__":
    main()
