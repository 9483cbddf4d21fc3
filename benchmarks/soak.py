"""The soak test at full length. `python benchmarks/soak.py [steps [engine ...]]`"""

import contextlib
import os
import sys
import tempfile

import harness

from support.soak import soak

if __name__ == "__main__":
    print("engine  largest error  memory over the last quarter  OOMs in the last half")
    for engine in sys.argv[2:] or [*harness.ENGINES, "zero1", "zero2"]:
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            stack.callback(os.chdir, os.getcwd())
            os.chdir(folder)
            error, growth, failures = soak(engine, int(sys.argv[1]) if sys.argv[1:] else 2000)
        print(f"{engine:8}{error:<15.1e}{growth:<30.3f}{failures}", flush=True)
