"""Runs the soak test at full length."""

import argparse
import os
import tempfile

import harness

from support.soak import soak


def soak_in_a_new_folder(engine, steps):
    previous = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            return soak(engine, steps)
        finally:
            os.chdir(previous)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="?", type=int, default=2000)
    parser.add_argument("engines", nargs="*", default=[*harness.ENGINES, "zero1", "zero2"])
    options = parser.parse_args()
    print("engine  largest error  memory over the last quarter  OOMs in the last half")
    for engine in options.engines:
        error, growth, failures = soak_in_a_new_folder(engine, options.steps)
        print(f"{engine:8}{error:<15.1e}{growth:<30.3f}{failures}", flush=True)


if __name__ == "__main__":
    main()
