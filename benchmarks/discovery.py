"""Measures what the entry point adds to the first `Trainer()` of a process."""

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


def main():
    factory_seconds = []
    trainer_seconds = []
    for _ in range(5):
        run = subprocess.run([sys.executable, "-c", ONE_PROCESS], capture_output=True, text=True, check=True)
        in_factory, in_trainer = run.stdout.split()
        factory_seconds.append(float(in_factory))
        trainer_seconds.append(float(in_trainer))
    factory = statistics.median(factory_seconds)
    trainer = statistics.median(trainer_seconds)
    print(f"factory, imports included: {factory * 1000:.1f} ms, {factory / trainer:.2f} of Trainer() itself")


if __name__ == "__main__":
    main()
