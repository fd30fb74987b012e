import argparse
import multiprocessing
import sys

import simulator
from simulator.scenario import invent
from simulator.world import check


def try_seed(seed):
    try:
        world = check(invent(seed))
    except Exception as error:
        return seed, f"{type(error).__name__}: {error}", 0, 0
    return seed, None, world.events, world.drivers - 1


def main():
    parser = argparse.ArgumentParser(prog="python -m simulator", description=simulator.__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many seeds to run")
    parser.add_argument("--seed", type=int, help="run this one alone, and print every event")
    options = parser.parse_args()
    if options.seed is not None:
        print(scenario := invent(options.seed))
        check(scenario, print)
        return 0
    with multiprocessing.get_context("fork").Pool() as pool:
        seeds, errors, events, restarts = zip(
            *pool.map(try_seed, range(options.seeds), 50), strict=True
        )
    failed = [(seed, error) for seed, error in zip(seeds, errors, strict=True) if error]
    for seed, error in failed[:20]:
        print(f"seed {seed}: {error}")
    print(f"{sum(events):,} events, {sum(restarts):,} restarts of the driver")
    print(f"{len(seeds) - len(failed):,} of {len(seeds):,} seeds hold")
    return bool(failed)


sys.exit(main())
