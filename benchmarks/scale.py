"""What a vote, an abandoned step and a survey cost, with the real protocols on simulated ranks.

`python benchmarks/scale.py [RANKS ...]`, each a multiple of 8
"""

import sys

import harness  # noqa: F401

from support.simulated_ranks import SimulatedJob

if __name__ == "__main__":
    print("| Groups | Ranks | Links | Protocol | Messages | Of one rank | Bytes of one rank | Rounds |")
    print("|---" * 8 + "|")
    for is_mesh in (False, True):
        for world in map(int, sys.argv[1:] or [64, 1024, 16384]):
            job = SimulatedJob(world, is_mesh)
            links = max(len(each.tree.links) for each in job.ranks)
            for name, run in (("Vote", job.vote), ("Abandoning", job.abandon), ("Survey", job.survey)):
                cells = ["HSDP" if is_mesh else "One", f"{world:,}", links, name, *(f"{n:,}" for n in run())]
                print(f"| {' | '.join(map(str, cells))} |", flush=True)
