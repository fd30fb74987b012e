"""The simulator's command line: run many seeds, or tell the story of one seed."""

import argparse
import multiprocessing
import sys
from functools import partial
from typing import NamedTuple

import simulator
from simulator import scenario, world

_DEFAULT_SEEDS = 10_000
_DEFAULT_SERVER_SEEDS = 1000
_SEEDS_IN_A_TASK = 50
_MOST_FAILURES_SHOWN = 20


class SeedResult(NamedTuple):
    """How the run of one seed went."""

    seed: int
    error: str | None = None
    events: int = 0
    restarts: int = 0


def try_seed(invent, check, seed):
    try:
        checked = check(invent(seed))
    except Exception as error:
        return SeedResult(seed, error=f"{type(error).__name__}: {error}")
    return SeedResult(seed, events=checked.events, restarts=checked.drivers - 1)


def run_seeds(invent, check, count):
    """Returns True if the invariants hold for all the seeds."""
    with multiprocessing.get_context("fork").Pool() as pool:
        results = pool.map(partial(try_seed, invent, check), range(count), _SEEDS_IN_A_TASK)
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
    parser.add_argument("--seeds", type=int, help="how many seeds to run")
    parser.add_argument("--seed", type=int, help="run this seed alone, and print every event")
    parser.add_argument(
        "--servers", action="store_true", help="simulate trials with parameter servers"
    )
    options = parser.parse_args()
    invent, check = _simulation(options.servers)
    if options.seed is None:
        default_count = _DEFAULT_SERVER_SEEDS if options.servers else _DEFAULT_SEEDS
        return 0 if run_seeds(invent, check, options.seeds or default_count) else 1
    invented = invent(options.seed)
    print(invented)
    check(invented, print)
    return 0


def _simulation(has_servers):
    """Returns the functions that invent a scenario and check it. Only servers need torch."""
    if not has_servers:
        return scenario.invent, world.check
    from simulator.servers.scenario import invent
    from simulator.servers.world import check

    return invent, check


sys.exit(main())
