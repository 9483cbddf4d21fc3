"""What the entry point adds to the first `Trainer()` of a process."""

import statistics
import subprocess
import sys

ONE_PROCESS = """
import time, lightning
start = time.perf_counter()
from keepstep_lightning._discovery import for_lightning
assert for_lightning()
middle = time.perf_counter()
lightning.Trainer(logger=False)
print(middle - start, time.perf_counter() - middle)
"""

if __name__ == "__main__":
    command = [sys.executable, "-c", ONE_PROCESS]
    runs = [
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() for _ in range(5)
    ]
    factory, trainer = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"factory, imports included: {factory * 1000:.1f} ms, {factory / trainer:.2f} of Trainer() itself")
