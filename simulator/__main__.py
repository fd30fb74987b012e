"""The simulator's command line: run many seeds, or tell the story of one seed."""

import argparse
import multiprocessing
import sys
from typing import NamedTuple

import simulator
from simulator.scenario import invent
from simulator.world import check

_SEEDS_IN_A_TASK = 50
_MOST_FAILURES_SHOWN = 20


class SeedResult(NamedTuple):
    """How the run of one seed went."""

    seed: int
    error: str | None = None
    events: int = 0
    restarts: int = 0


def try_seed(seed):
    try:
        world = check(invent(seed))
    except Exception as error:
        return SeedResult(seed, error=f"{type(error).__name__}: {error}")
    return SeedResult(seed, events=world.events, restarts=world.drivers - 1)


def run_seeds(count):
    """Returns True if the invariants hold for all the seeds."""
    with multiprocessing.get_context("fork").Pool() as pool:
        results = pool.map(try_seed, range(count), _SEEDS_IN_A_TASK)
    failures = [result for result in results if result.error]
    for failure in failures[:_MOST_FAILURES_SHOWN]:
        print(f"seed {failure.seed}: {failure.error}")
    events = sum(result.events for result in results)
    restarts = sum(result.restarts for result in results)
    print(f"{events:,} events, {restarts:,} restarts of the driver")
    print(f"{count - len(failures):,} of {count:,} seeds hold")
    return not failures


def main():
    parser = argparse.ArgumentParser(prog="python -m simulator", description=simulator.__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many seeds to run")
    parser.add_argument("--seed", type=int, help="run this seed alone, and print every event")
    options = parser.parse_args()
    if options.seed is None:
        return 0 if run_seeds(options.seeds) else 1
    scenario = invent(options.seed)
    print(scenario)
    check(scenario, print)
    return 0


sys.exit(main())
