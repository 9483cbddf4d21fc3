"""Counts what a vote, an abandoned step and a survey cost, with the real protocols on simulated ranks."""

import argparse

import harness  # noqa: F401

from support.simulated_ranks import SimulatedJob


def print_rows(groups, world):
    job = SimulatedJob(world, groups == "HSDP")
    links = max(len(rank.tree.links) for rank in job.ranks)
    for protocol, run in (("Vote", job.vote), ("Abandoning", job.abandon), ("Survey", job.survey)):
        costs = " | ".join(f"{cost:,}" for cost in run())
        print(f"| {groups} | {world:,} | {links} | {protocol} | {costs} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[64, 1024, 16384], help="multiples of 8")
    worlds = parser.parse_args().ranks
    print("| Groups | Ranks | Links | Protocol | Messages | Of one rank | Bytes of one rank | Rounds |")
    print("|---" * 8 + "|")
    for groups in ("One", "HSDP"):
        for world in worlds:
            print_rows(groups, world)


if __name__ == "__main__":
    main()
